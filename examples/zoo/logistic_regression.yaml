# logistic_regression on Frappe.
dataset:
  - {name: train, data_path: "{workspace}/frappe/frappe.train.libfm*", batch_size: 2048, cache: true, shuffle_buffer: 300000}
  - {name: valid, data_path: "{workspace}/frappe/frappe.validation.libfm*", batch_size: 2048, cache: true}
  - {name: test, data_path: "{workspace}/frappe/frappe.test.libfm*"}
hyper_parameters:
  num_field: 10
  optimizer: {class: Adam, learning_rate: 0.01, l2: 0.00003}
phase: [{name: train, model: logistic_regression}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 30
    validation: {dataset_name: valid, metric: auc, patience: 3, decay_factor: 0.2, decay_patience: 1, min_delta: 0.00005}
    save_checkpoint_path: model/logistic_regression
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

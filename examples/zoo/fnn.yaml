# fnn on Frappe.
dataset:
  - {name: train, data_path: "{workspace}/frappe/frappe.train.libfm*", batch_size: 2048, cache: true, shuffle_buffer: 300000}
  - {name: valid, data_path: "{workspace}/frappe/frappe.validation.libfm*", batch_size: 2048, cache: true}
  - {name: test, data_path: "{workspace}/frappe/frappe.test.libfm*"}
hyper_parameters:
  num_field: 10
  optimizer: {class: Adam, learning_rate: 0.003, l2: 0.0001}
  sparse_feature_dim: 16
  init_std: 0.001
  use_batchnorm: true
  act: relu
  dropout_rate: 0.2
phase: [{name: fm, model: fm, dataset_name: train}, {name: train, model: fnn}, {name: test, model: fnn}]
runner:
  - {name: fm, class: train, phases: fm, epochs: 10, save_checkpoint_path: model/fnn_fm, save_checkpoint_interval: 10}
  - name: train
    class: train
    phases: train
    init_pretraining_model_path: model/fnn_fm/9
    epochs: 30
    validation: {dataset_name: valid, metric: auc, patience: 3, decay_factor: 0.2, decay_patience: 1, min_delta: 0.00005}
    save_checkpoint_path: model/fnn
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

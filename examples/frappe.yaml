# DeepFM on Frappe, the context-aware app usage log of Baltrunas, Church, Karatzoglou and Oliver (2015),
# in the libfm form and split of He and Chua (2017). The data is for research and is not included.
#
#   slotrec run examples/frappe.yaml -o workspace=FOLDER_WITH_THE_FILES
workspace: .
seed: 0

dataset:
  - {name: train, data_path: "{workspace}/frappe.train.libfm*", batch_size: 4096, cache: true, shuffle_buffer: 300000}
  - {name: valid, data_path: "{workspace}/frappe.validation.libfm*", batch_size: 4096, cache: true}
  - {name: test, data_path: "{workspace}/frappe.test.libfm*", batch_size: 4096}

hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.001, l2: 0.05}
  num_field: 10
  sparse_feature_dim: 10
  init_std: 0.0001
  fc_sizes: [400, 400, 400]
  use_batchnorm: true
  dropout_rate: 0.2

phase:
  - {name: train, model: deepfm}
  - {name: test}

runner:
  - name: train
    class: train
    phases: train
    epochs: 40
    validation: {dataset_name: valid, metric: auc, patience: 4, decay_factor: 0.1, decay_patience: 2}
    save_checkpoint_path: model/frappe
    save_checkpoint_interval: 10
  - {name: test, class: infer, phases: test}

# share_bottom on UCI's census income: column 41 is an income over 50,000, and 7 is having never married.
dataset:
  - name: train
    data_path: "{workspace}/census_income/train.csv*"
    header: false
    batch_size: 1024
    cache: true
    label: {41: {positive: "50000+."}, 7: {positive: Never married}}
    features: {  # by their places in columns.txt; all but the labels and the instance weight
      0: &number {type: numeric, log: true, buckets: 32}, 5: *number, 16: *number, 17: *number, 18: *number, 30: *number, 39: *number,
      1, 2, 3, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 19, 20, 21, 22, 23, 25, 26, 27, 28, 29, 31, 32, 33, 34, 35, 36, 37, 38, 40,
    }
  - {name: valid, data_path: "{workspace}/census_income/valid.csv*", cache: true}
  - {name: test, data_path: "{workspace}/census_income/test.csv*"}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.002}
  sparse_feature_dim: 4
phase: [{name: train, model: share_bottom}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 10
    validation: {dataset_name: valid, metric: 41_auc, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/share_bottom
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

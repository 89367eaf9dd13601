# The twin of listwise.yaml that sees each film alone.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/u.data*"
    header: false
    batch_size: 64
    interactions: {user: 0, item: 1, rating: 2, time: 3, threshold: 4, list_length: 5, part: train}
  - {name: valid, interactions: {part: valid}}
  - {name: test, interactions: {part: test}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.002}
  sparse_optimizer: {class: Adagrad, learning_rate: 0.05}
  embed_size: 8
  dropout_rate: 0.3
  hidden_size: 16
  pointwise: true
phase: [{name: train, model: listwise}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 15
    validation: {dataset_name: valid, metric: auc, patience: 3, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/listwise_pointwise
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

# gru4rec on Diginetica; the last 3% of the training sessions choose the epoch.
dataset:
  - name: train
    data_path: "{workspace}/diginetica/train.txt*"
    batch_size: 256
    sessions: {span: [0, 0.97], repeats: true, history: 20, stride: 20}
  - {name: valid, sessions: {span: [0.97, 1], part: all}}
  - {name: test, data_path: "{workspace}/diginetica/test.txt*", sessions: {part: test}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  sparse_feature_dim: 64
  dropout_rate: 0.3
  neg_num: 2048
  recall_k: 20
phase: [{name: train, model: gru4rec}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 5
    validation: {dataset_name: valid, metric: hr@20, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/gru4rec
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

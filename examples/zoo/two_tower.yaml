# two_tower on MovieLens 1M in the split of BARS; one item of each training user chooses the epoch.
dataset:
  - name: train
    data_path: "{workspace}/movielens_1m/train.txt*"
    batch_size: 1024
    sessions: {user: true, part: train, history: 0}
  - {name: valid, sessions: {part: valid}}
  - name: test
    data_path: "{workspace}/movielens_1m/test.txt*"
    sessions: {earlier_path: "{workspace}/movielens_1m/train.txt*"}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  recall_k: 20
  temperature: 0.15
phase: [{name: train, model: two_tower}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 10
    validation: {dataset_name: valid, metric: recall@20, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/two_tower
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

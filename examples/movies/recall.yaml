# The first stage of recommend.py: from a user's last films to a hundred candidates.
dataset:
  - name: train
    data_path: "{workspace}/u.data*"
    header: false
    batch_size: 512
    interactions: {user: 0, item: 1, time: 3, history: 10, part: train}
  - {name: valid, interactions: {part: valid}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  recall_k: [10, 100]
  temperature: 0.2
phase: [{name: train, model: two_tower}]
runner:
  - name: train
    epochs: 6
    validation: {dataset_name: valid, metric: hr@100, patience: 2}
    save_checkpoint_path: model/movies/recall
    keep_checkpoints: 1

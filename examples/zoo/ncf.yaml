# ncf on MovieLens 100K, with each user's last film against 99 that the user never rated.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/sequences.txt*"
    batch_size: 1024
    sessions: {user: true, part: train, history: 0, negatives: 4}
    group: user
    metrics: [hr@10, ndcg@10]
  - {name: valid, batch_size: 4096, sessions: {part: valid, negatives: 99}}
  - {name: test, batch_size: 4096, sessions: {part: test, negatives: 99}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.003}
  latent_dim: 16
phase: [{name: train, model: ncf}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 20
    validation: {dataset_name: valid, metric: ndcg@10, patience: 3, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/ncf
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

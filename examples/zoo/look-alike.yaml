# look-alike on MovieLens 100K: a user's last films are the seeds, and the next stands against 99 others.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/sequences.txt*"
    batch_size: 1024
    sessions: {user: true, part: train, history: 20, negatives: 2}
    group: user
    metrics: [hr@10, ndcg@10]
  - {name: valid, batch_size: 4096, sessions: {part: valid, negatives: 99}}
  - {name: test, batch_size: 4096, sessions: {part: test, negatives: 99}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  user_emb_size: 32
  transformed_size: 32
  cluster_num: 5
phase: [{name: train, model: look-alike}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 5
    validation: {dataset_name: valid, metric: ndcg@10, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/look-alike
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

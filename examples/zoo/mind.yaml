# mind on MovieLens 100K, ranking all films that a user has not rated.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/sequences.txt*"
    batch_size: 512
    sessions: {user: true, part: train, history: 16}
  - {name: valid, batch_size: 512, sessions: {part: valid}}
  - {name: test, batch_size: 512, sessions: {part: test}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  sparse_feature_dim: 32
  context_slots: []
  neg_num: 512
  recall_k: 10
phase: [{name: train, model: mind}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 10
    validation: {dataset_name: valid, metric: ndcg@10, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/mind
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

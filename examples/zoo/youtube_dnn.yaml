# youtube_dnn on MovieLens 100K, ranking all films that a user has not rated.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/sequences.txt*"
    batch_size: 512
    sessions: {user: true, part: train, history: 10}
  - {name: valid, batch_size: 512, sessions: {part: valid}}
  - {name: test, batch_size: 512, sessions: {part: test}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.003}
  negatives: uniform
  neg_num: 512
  recall_k: 10
phase: [{name: train, model: youtube_dnn}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 15
    validation: {dataset_name: valid, metric: ndcg@10, patience: 3, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/youtube_dnn
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

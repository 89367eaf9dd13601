# tdm on MovieLens 100K, ranking all films that a user has not rated.
dataset:
  - name: train
    data_path: "{workspace}/movielens_100k/sequences.txt*"
    batch_size: 256
    sessions: {user: true, part: train, history: 8}
  - {name: valid, batch_size: 64, sessions: {part: valid}}
  - {name: test, batch_size: 64, sessions: {part: test}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.003}
  context_slots: []
  node_emb_size: 24
  fc_sizes: [64, 32]
  child_nums: 4
  neg_sampling_list: [2, 4, 6]
  beam_size: 50
  recall_k: 10
phase: [{name: train, model: tdm}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 6
    validation: {dataset_name: valid, metric: ndcg@10, patience: 2, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/tdm
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

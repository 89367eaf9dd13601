# din on Amazon Beauty, with each user's item against 10 that the user never had.
dataset:
  - name: train
    data_path: "{workspace}/amazon_beauty/Beauty.txt*"
    batch_size: 1024
    sessions: {user: true, part: train, history: 10, negatives: 2}
    group: user
  - {name: valid, batch_size: 2048, sessions: {part: valid, negatives: 10}}
  - {name: test, batch_size: 2048, sessions: {part: test, negatives: 10}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.003}
  context_slots: []
phase: [{name: train, model: din}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 8
    validation: {dataset_name: valid, metric: gauc, patience: 1, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/din
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

# tagspace on the TREC questions; a tenth of the training ones choose the epoch.
dataset:
  - name: train
    data_path: "{workspace}/trec/train.txt*"
    batch_size: 50
    text: {lines: labelled}
  - {name: test, data_path: "{workspace}/trec/test.txt*"}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.002}
  dropout_rate: 0.3
  margin: 1
  win_size: 3
phase: [{name: train, model: tagspace}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 15
    validation: {holdout: 0.1, metric: accuracy, patience: 4, decay_factor: 0.5, decay_patience: 2}
    save_checkpoint_path: model/tagspace
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

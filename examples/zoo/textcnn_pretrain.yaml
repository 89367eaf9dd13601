# textcnn_pretrain on the TREC questions, from the vectors of word2vec.yaml, which runs first.
dataset:
  - name: train
    data_path: "{workspace}/trec/train.txt*"
    batch_size: 50
    text: {lines: labelled}
  - {name: test, data_path: "{workspace}/trec/test.txt*"}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.002}
  emb_dim: 64
phase: [{name: train, model: textcnn_pretrain}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    init_pretraining_model_path: model/word2vec/4
    reset: item
    epochs: 15
    validation: {holdout: 0.1, metric: accuracy, patience: 4, decay_factor: 0.5, decay_patience: 2}
    save_checkpoint_path: model/textcnn_pretrain
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

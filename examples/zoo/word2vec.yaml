# word2vec on a sample of Wikipedia, scored on WordSim-353.
dataset:
  - name: train
    data_path: "{workspace}/wiki_small/corpus.txt*"
    batch_size: 2048
    shuffle_buffer: 1000000
    text: {window: 10, subsample: 0.0001}
  - {name: test, data_path: "{workspace}/wiki_small/wordsim353.tsv*", text: {lines: pairs}}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.005}
  sparse_feature_dim: 64
phase: [{name: train, model: word2vec}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 5
    save_checkpoint_path: model/word2vec
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

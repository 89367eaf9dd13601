dataset: [{name: train, data_path: rows.libfm, batch_size: 20, shuffle_buffer: 0}]
hyper_parameters:
  optimizer: {class: Adagrad, learning_rate: 0.1}
  sparse_optimizer: {class: FTRL, learning_rate: 0.5, l1: 0.001}
  sparse_feature_dim: 2
  init_std: 0.3
phase: [{name: train, model: fm, thread_num: 1}]
runner: [{name: train, precision: fp32, save_checkpoint_path: ck}]

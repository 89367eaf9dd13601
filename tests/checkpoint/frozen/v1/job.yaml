dataset:
- name: train
  data_path: train.txt
  batch_size: 64
  sparse_slots: click user item tag
  dense_slots: price:1
- name: test
  data_path: test.txt
hyper_parameters:
  optimizer:
    class: Adam
    learning_rate: 0.02
  fc_sizes:
  - 16
  - 8
phase:
- name: train
  model: deepfm
- name: test
runner:
- name: train
  class: train
  phases: train
  save_checkpoint_path: ck
  epochs: 2
  precision: fp32
  save_step_interval: 2
- name: test
  class: infer
  phases: test

dataset:
- name: train
  data_path: log
  batch_size: 64
  sparse_slots: click user item tag
  dense_slots: price:1
hyper_parameters:
  optimizer:
    class: Adam
    learning_rate: 0.02
  fc_sizes:
  - 16
  - 8
  table_limits:
    admit_count: 2
    decay: 0.5
    min_score: 0.3
phase:
- name: train
  model: deepfm
runner:
- name: train
  class: train
  phases: train
  save_checkpoint_path: ck
  precision: fp32
  periods:
    start_day: 20260101
  init_model_path: first/0
  freeze:
  - factors
  - deep.linears.0

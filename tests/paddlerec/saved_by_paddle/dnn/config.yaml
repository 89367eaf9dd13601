dataset:
- name: d
  data_path: rows.txt
  sparse_slots: click a b
  dense_slots: d:2
hyper_parameters:
  sparse_feature_number: 20
  sparse_feature_dim: 4
  fc_sizes:
  - 8
  - 4
  optimizer:
    class: Adam
    learning_rate: 0.02
phase:
- name: p
  model: '{workspace}/model.py'
runner:
- name: r
  class: infer
  init_model_path: '{workspace}/increment'

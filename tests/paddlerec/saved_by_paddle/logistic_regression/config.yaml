dataset:
- name: d
  data_path: rows.txt
  sparse_slots: label feat_idx
  dense_slots: feat_value:3
hyper_parameters:
  sparse_feature_number: 20
  num_field: 3
  reg: 0.001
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

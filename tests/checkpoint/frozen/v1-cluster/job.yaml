dataset:
  - {name: train, data_path: train.txt, sparse_slots: click user item tag, dense_slots: "price:1", batch_size: 16}
hyper_parameters: {sparse_feature_dim: 2}
phase:
  - {name: train, model: fm}
runner:
  - {name: train, class: local_cluster_train, fleet_mode: pslib, distribute_strategy: sync, worker_num: 2,
     server_num: 2, precision: fp32, save_checkpoint_path: ck, save_step_interval: 5}

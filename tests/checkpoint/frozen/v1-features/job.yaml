dataset:
  - name: train
    data_path: rows.csv
    batch_size: 16
    label: {click: {positive: won}, spend: {real: true}}
    min_count: 3
    features:
      user: categorical
      item: categorical
      price: {type: numeric, log: true, buckets: 4, missing_flag: true}
      tags: {type: multi, pooling: mean}
      past: {type: sequence, length: 2, separator: " ", shares: item}
      title: text
      v: {type: vector, length: 2}
      at: time
      both: {type: cross, of: [tags, price, at.hour], min_count: 1}
hyper_parameters: {sparse_feature_dim: 2, fc_sizes: [4], init_std: 0.5, optimizer: {class: SGD}}
phase:
  - {name: train, model: dnn}
runner:
  - {name: train, precision: fp32, save_checkpoint_path: ck}

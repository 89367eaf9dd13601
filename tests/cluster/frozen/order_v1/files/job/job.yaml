dataset: [{name: train, data_path: "{workspace}/train.txt", sparse_slots: click user item}]
phase: [{name: train, model: fm}]
runner: [{name: train, save_checkpoint_path: model}]

# multiview-simnet on SICK: a sentence related by 4 of 5 or more, against random ones of the same file.
dataset:
  - name: train
    data_path: "{workspace}/sick/SICK_train.txt*"
    batch_size: 128
    label: {relatedness_score: {threshold: 4}}
    features:
      query: {type: text, column: sentence_A}
      doc: {type: text, column: sentence_B}
  - {name: valid, data_path: "{workspace}/sick/SICK_trial.txt*", batch_size: 5000}
  - {name: test, data_path: "{workspace}/sick/SICK_test_annotated.txt*", batch_size: 5000}
hyper_parameters:
  optimizer: {class: Adam, learning_rate: 0.003}
  margin: 0.5
  neg_num: 8
phase: [{name: train, model: multiview-simnet}, {name: test}]
runner:
  - name: train
    class: train
    phases: train
    epochs: 10
    validation: {dataset_name: valid, metric: pair_accuracy, patience: 3, decay_factor: 0.3, decay_patience: 1}
    save_checkpoint_path: model/multiview-simnet
    keep_checkpoints: 1
  - {name: test, class: infer, phases: test}

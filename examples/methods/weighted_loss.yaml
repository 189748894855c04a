# An overlay: the weighted-loss baseline.
trainer:
  callbacks+:
    - class_path: WeightedLoss
      init_args: {start_epoch: last_stage, weight: 10}

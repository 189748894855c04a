# An overlay: the negative-penalty baseline.
trainer:
  callbacks+:
    - class_path: NegativePenalty
      init_args: {start_epoch: last_stage, weight: 10}

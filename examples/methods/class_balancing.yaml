# An overlay: the class-balancing baseline.
trainer:
  callbacks+:
    - class_path: ClassBalancing
      init_args: {start_epoch: last_stage, beta: 0.99}

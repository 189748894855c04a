# An overlay: feature split. The paper's alpha_min is 5 on DeepFashion.
trainer:
  callbacks+:
    - class_path: FeatureSplit
      init_args: {start_epoch: last_stage, alpha_min: 3}

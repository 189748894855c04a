# An overlay: the CAM regulariser.
trainer:
  callbacks+:
    - class_path: CAMRegularizer
      init_args: {start_epoch: last_stage, overlap_weight: 0.1, anchor_weight: 0.1}

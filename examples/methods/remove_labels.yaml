# An overlay: the baseline that clears co-occurring contexts' labels.
trainer:
  callbacks+:
    - class_path: RemoveCooccurLabels
      init_args: {start_epoch: last_stage}

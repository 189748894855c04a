# An overlay: the baseline that drops co-occurring images.
trainer:
  callbacks+:
    - class_path: RemoveCooccurImages
      init_args: {start_epoch: last_stage}

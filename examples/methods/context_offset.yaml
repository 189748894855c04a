# An overlay: the context offset. Its strength trades co-occur AP for exclusive AP.
trainer:
  callbacks+:
    - class_path: ContextOffset
      init_args: {start_epoch: last_stage, strength: 0.5}

# An overlay: attribute decorrelation. Give your own groups in a flag that follows it, as in
#
#   --trainer.callbacks.groups '[[cat, dog], [bus, car]]'
trainer:
  callbacks+:
    - class_path: AttributeDecorrelation
      init_args: {start_epoch: last_stage, groups: awa, weight: 1.0e-4}

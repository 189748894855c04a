# An overlay: GroupDRO (Sagawa et al., ICLR 2020), which weights the groups that do worst.
trainer:
  callbacks+:
    - class_path: GroupDRO
      init_args: {start_epoch: last_stage, skip_empty: true}

# An overlay: the head as the authors' code has it, rather than as Eq. 7 is printed.
model:
  head:
    class_path: CCDHead
    init_args: {fusion: gate, subtract_first: true, pooling: max, redraw_classifier: true}
trainer:
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 5, restart: true}
    - class_path: EMA

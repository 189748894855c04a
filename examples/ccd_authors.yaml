# An overlay, to be given last: the head as the authors' code has it, rather than as Eq. 7 is printed.
model:
  head:
    class_path: CCDHead
    init_args:
      fusion: gate
      gate_bias: true
      subtract_first: true
      pooling: authors
      redraw_classifier: true
trainer:
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: paper, restart: true} # 5 epochs, or 2 on a transformer
    - class_path: EMA

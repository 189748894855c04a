# An overlay, to be given last: Table 5's plain row, a linear head.
model:
  head:
    class_path: LinearHead
trainer:
  callbacks:
    - class_path: EMA

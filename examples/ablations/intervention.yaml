# An overlay, to be given last: Table 5's intervention-only row (Eq. 5).
model:
  head:
    class_path: InterventionalHead
trainer:
  callbacks:
    - class_path: EMA

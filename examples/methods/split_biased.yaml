# An overlay: the split-biased baseline. It starts as soon as it has pairs, so give --pairs to train
# it from the first epoch, as the paper does.
model:
  head: SplitBiasedHead
trainer:
  callbacks+:
    - class_path: SplitBiased

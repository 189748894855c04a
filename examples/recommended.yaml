# An overlay for a linear head on a network that you must keep. If any will do, `lightning debias`
# gains far more. This trains plainly, then moves the backbone part of the way back to its
# pretrained weights and refits the last layer with the context offset.
# Validation chooses how far, so either step is left out where it does not help.
#
#   lightning fit --config RECIPE --config examples/recommended.yaml
#
# For a model that is already trained: lightning refit --ckpt_path CKPT --out NEW --rewind true
refit:
  rewind: true
  max_cooccur_loss: 0.01

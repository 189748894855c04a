# An overlay for a CPU or a small data set. Give it after a recipe:
#
#   lightning fit --config examples/ccd_coco.yaml --config examples/small.yaml --data.root PATH
#
# docs/methods/ccd.md has its head's scores, and the reason for each departure from Eq. 7.
recipe_batch_size: null
data:
  image_size: 128
  batch_size: 32
  augment: flip
model:
  backbone: resnet18.a1_in1k
  frozen_stages: 4 # Only layer4 and the head learn.
  head:
    class_path: CCDHead
    init_args: {tau: 8, bias: prior, keep_mean_logits: true, init_scale: 0.1}
  lr: 3.0e-3
  head_lr_factor: 3
trainer:
  max_epochs: 8
  accumulate_grad_batches: 1
  log_every_n_steps: 10
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 2}
    - class_path: EMA

# The protocol of Singh et al., CVPR 2020: 100 plain epochs, discovery, then 20 epochs at 0.01.
# Alone it trains the plain model. Add a method from examples/methods:
#
#   lightning fit --config examples/singh_coco.yaml --config examples/methods/feature_split.yaml \
#       --data.root ~/data/coco
recipe_batch_size: 200 # 4 GPUs x 50 images
data:
  root: data/coco
  image_size: 224
  batch_size: 50
  augment: random_crop
model:
  backbone: resnet50.tv_in1k
  optimizer: SGD
  optimizer_args: {momentum: 0.9}
  weight_decay: 0
  lr: 0.1
  schedule: constant
  decay_epochs: [60]
  stages:
    - {start_epoch: 100, lr: 0.01}
trainer:
  max_epochs: 120
  precision: 16-mixed
  callbacks:
    - class_path: BiasDiscovery
      init_args: {start_epoch: last_stage, fraction: 0.2, k: 20, min_cooccurrence: 0.2}

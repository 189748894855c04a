# Singh et al., CVPR 2020, on Animals with Attributes 2. Alone it trains the plain model. Add a method
# from examples/methods, and --pairs awa for the paper's own pairs:
#
#   lightning fit --config examples/singh_awa.yaml --config examples/methods/feature_split.yaml \
#       --data.root ~/data/Animals_with_Attributes2
#
# As in the paper, the pairs are found on the test animals, which overstates their gaps there.
# Validation is on test too, so report last.ckpt.
recipe_batch_size: 200 # 4 GPUs x 50 images
data:
  root: data/Animals_with_Attributes2
  val_split: test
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
  decay_epochs: [10]
  stages:
    - {start_epoch: 20, lr: 0.01}
trainer:
  max_epochs: 40
  precision: 16-mixed
  callbacks:
    - class_path: BiasDiscovery
      init_args: {split: test, min_cooccurrence: 0.2}

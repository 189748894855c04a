# Singh et al., CVPR 2020, on DeepFashion's 250 commonest attributes. Alone it trains the plain
# model. Add a method from examples/methods, and --pairs deepfashion for the paper's own pairs. The
# paper reports top-3 recall, and gives feature split an alpha_min of 5:
#
#   lightning fit --config examples/singh_deepfashion.yaml --data.root ~/data/deepfashion \
#       --config examples/methods/feature_split.yaml --trainer.callbacks.alpha_min 5
recipe_batch_size: 200 # 4 GPUs x 50 images
data:
  root: data/deepfashion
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
  decay_epochs: [30]
  stages:
    - {start_epoch: 50, lr: 0.01}
trainer:
  max_epochs: 70
  precision: 16-mixed
  callbacks:
    - class_path: BiasDiscovery
      init_args: {split: val, min_cooccurrence: 0.1}

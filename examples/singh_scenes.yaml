# Singh et al.'s protocol on generated scenes, with nothing to download: plain epochs, discovery on
# a held-out share of train, then a second stage. Add a method from examples/methods:
#
#   lightning fit --config examples/singh_scenes.yaml --config examples/methods/feature_split.yaml
data:
  root: data/scenes
  generate_scenes: true
  image_size: 64
  batch_size: 32
model:
  backbone: resnet10t
  backbone_args: {channels: [32, 48, 64, 128], stem_width: 16}
  pretrained: false
  lr: 2.0e-3
  stages:
    - {start_epoch: 2, lr: 1.0e-3}
trainer:
  devices: 1
  max_epochs: 3
  callbacks:
    - class_path: BiasDiscovery
      init_args: {start_epoch: last_stage, min_exclusive: 3, min_cooccurrence: 0.5}

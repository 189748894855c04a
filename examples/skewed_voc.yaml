# A benchmark that two CPU cores can train: VOC2007, with only 5% of each biased class's training
# images out of context. Alone it trains the plain model. docs/benchmark.md has the results.
#
#   lightning fit --config examples/skewed_voc.yaml --config examples/methods/feature_split.yaml \
#       --data.root ~/data/VOCdevkit
data:
  root: data/VOCdevkit
  image_size: 160
  batch_size: 32
  augment: none
  difficult: present
  test_split: val
  skew:
    exclusive_fraction: 0.05
    pairs:
      - [bicycle, person]
      - [bottle, person]
      - [bus, car]
      - [diningtable, chair]
      - [horse, person]
      - [motorbike, person]
      - [sofa, chair]
      - [dog, person]
model:
  backbone: resnet18.a1_in1k
  frozen_stages: 4 # Only layer4 and the head learn.
  lr: 1.0e-3
  head_lr_factor: 5
  stages:
    - {start_epoch: 3, lr: 5.0e-4}
trainer:
  devices: 1
  max_epochs: 5
  check_val_every_n_epoch: 5
  callbacks:
    - class_path: BiasMonitor

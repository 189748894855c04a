# Our main advice against its fair baseline: a local head and a linear probe on one frozen DINOv2.
#
#   lightning compare --config examples/compare_local_head.yaml --data.root PATH --out compared \
#       --pairs audit/pairs.csv
#
# `lightning debias` makes the first comparison from a single pass. This config runs the backbone in
# every epoch, so it wants a GPU, but it takes any callback and any augmentation.
title: The local head
recipe:
  - data: {root: data/coco, image_size: 224, batch_size: 32}
    model: {backbone: vit_small_patch14_dinov2.lvd142m, frozen_stages: -1, lr: 3.0e-3}
    trainer: {max_epochs: 8, precision: 16-mixed}
methods:
  standard:
    config: {model: {head: {class_path: LinearHead, init_args: {bias: prior}}}}
    knob: {model.lr: [1.0e-3, 3.0e-3]}
  local_head:
    config: {model: {head: {class_path: LocalHead, init_args: {sharpness: 2}}}}
    knob: {model.lr: [1.0e-3, 3.0e-3]}
  local_head+offset:
    config: {model: {head: {class_path: LocalHead, init_args: {sharpness: 2}}}}
    callbacks: [{class_path: ContextOffset, init_args: {strength: 0.25}}]
    knob: {model.lr: [1.0e-3, 3.0e-3]}

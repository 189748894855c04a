# CCD on generated scenes, with nothing to download. Rings nearly always come with squares in
# training, and stars with triangles; in validation they do only half the time.
data:
  root: data/scenes
  generate_scenes: true
  image_size: 64
  batch_size: 32
model:
  backbone: resnet10t
  backbone_args: {channels: [32, 48, 64, 128], stem_width: 16}
  pretrained: false
  head:
    class_path: CCDHead
    init_args: {tau: 8, bias: prior, keep_mean_logits: true, init_scale: 0.1}
  loss: FocalLoss
  lr: 5.0e-3
trainer:
  devices: 1
  max_epochs: 8
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 3}
    - class_path: EMA

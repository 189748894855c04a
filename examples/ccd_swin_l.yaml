# An overlay on ccd_coco.yaml: Table 1's Swin-L, pretrained on ImageNet-22k.
data:
  image_size: 384
  batch_size: 4
model:
  backbone: swin_large_patch4_window12_384.ms_in22k
  loss:
    class_path: AsymmetricLoss
    init_args: {gamma_neg: 1, gamma_pos: 0, clip: 0}
  lr: 5.0e-5
trainer:
  accumulate_grad_batches: 32
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 2}
    - class_path: EMA

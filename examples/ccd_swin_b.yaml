# An overlay on ccd_coco.yaml: Table 1's Swin-B, pretrained on ImageNet-22k.
# The loss, rate and batch stay the paper's. docs/methods/ccd.md has those of the authors' README.
data:
  image_size: 384
  batch_size: 8
model:
  backbone: swin_base_patch4_window12_384.ms_in22k
trainer:
  accumulate_grad_batches: 16
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 2}
    - class_path: EMA

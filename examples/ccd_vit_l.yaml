# An overlay on ccd_coco.yaml: Table 1's ViT-L/16, pretrained on ImageNet-22k.
data:
  image_size: 224
  batch_size: 16
model:
  backbone: vit_large_patch16_224.orig_in21k
trainer:
  accumulate_grad_batches: 8
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 2}
    - class_path: EMA

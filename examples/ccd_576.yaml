# An overlay on ccd_coco.yaml: Table 1's ResNet-101 at 576 px.
data:
  image_size: 576
  batch_size: 16
trainer:
  accumulate_grad_batches: 8

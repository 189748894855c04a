# CCD on PASCAL VOC 2012, from the COCO model: Table 3 of Liu et al., CVPR 2022.
# The test labels are withheld, so a twentieth of trainval validates, and the server scores test.
#
#   lightning fit --config examples/ccd_voc2012.yaml --data.root ~/data/VOCdevkit \
#       --model.init_from COCO.ckpt
#   lightning voc_submission --ckpt_path VOC.ckpt --root ~/data/VOCdevkit --out submission
recipe_batch_size: 512 # 4 GPUs x 32 images x 4 steps of accumulation
data:
  root: data/VOCdevkit
  year: 2012
  train_split: trainval
  val_fraction: 0.05
  image_size: 448
  batch_size: 32
  augment: cutout_randaugment
model:
  backbone: resnet101.tv_in1k
  init_from: checkpoints/ccd_coco.ckpt # Your model from ccd_coco.yaml, or null for ImageNet's.
  head: CCDHead
  loss:
    class_path: FocalLoss
    init_args: {gamma: 1}
  lr: 2.0e-4
  optimizer: Adam
  # The authors' 2e-4 and 1e-8, divided by 512 x 20 as in ccd_coco.yaml.
  weight_decay: 1.9531e-8
  optimizer_args: {betas: [0.9, 0.9999], eps: 9.7656e-13}
trainer:
  max_epochs: 40
  accumulate_grad_batches: 4
  precision: 16-mixed
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 5}
    - class_path: EMA
      init_args: {decay: 0.9997}

# Causal Context Debiasing on COCO: the recipe of Liu et al., CVPR 2022, with Eq. 7 as printed.
# It uses every visible GPU, in fp16, or else the CPU, in fp32.
#
#   lightning fit --config examples/ccd_coco.yaml --data.root ~/data/coco
recipe_batch_size: 512 # 4 GPUs x 32 images x 4 steps of accumulation
data:
  root: data/coco
  year: 2014
  strict_year: false # Other data is read too, with a note.
  stuff: false # The 80 objects, even if COCO-Stuff is in the same folder.
  image_size: 448
  batch_size: 32 # A device. Meant for a 16 GB V100.
  augment: cutout_randaugment
  drop_unlabelled: true
model:
  backbone: resnet101.tv_in1k
  head: CCDHead
  loss:
    class_path: FocalLoss
    init_args: {gamma: 1}
  lr: 2.0e-4
  schedule: one_cycle
  warmup: 0.2
  optimizer: Adam
  # The authors sum their loss over 512 images and 80 classes, and ours is a mean. Their decay
  # (2e-4) and Adam's epsilon (1e-8) are divided by 512 x 80 to give the same steps.
  weight_decay: 4.8828e-9
  optimizer_args: {betas: [0.9, 0.9999], eps: 2.4414e-13}
trainer:
  max_epochs: 40
  accumulate_grad_batches: 4
  precision: 16-mixed
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 5}
    - class_path: EMA
      init_args: {decay: 0.9997}

# CCD on NUS-WIDE: Table 4 of Liu et al., CVPR 2022. They follow the evaluation of Ridnik et al.,
# whose split is nus_wid_data.csv. The official folder works too, with its other split.
#
#   lightning fit --config examples/ccd_nuswide.yaml --data.root ~/data/nuswide/nus_wid_data.csv
recipe_batch_size: 512 # 4 GPUs x 32 images x 4 steps of accumulation
data:
  root: data/nuswide
  drop_unlabelled: true
  image_size: 448
  batch_size: 32
  augment: cutout_randaugment
model:
  backbone: resnet101.tv_in1k
  head: CCDHead
  loss:
    class_path: FocalLoss
    init_args: {gamma: 1}
  lr: 2.0e-4
  optimizer: Adam
  # The authors' 2e-4 and 1e-8, divided by 512 x 81 as in ccd_coco.yaml.
  weight_decay: 4.8225e-9
  optimizer_args: {betas: [0.9, 0.9999], eps: 2.4113e-13}
trainer:
  max_epochs: 40
  accumulate_grad_batches: 4
  precision: 16-mixed
  callbacks:
    - class_path: ConfounderSnapshot
      init_args: {start_epoch: 5}
    - class_path: EMA
      init_args: {decay: 0.9997}

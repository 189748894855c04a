# Table 2 of Liu et al., CVPR 2022. results.json has each class's AP.
#
#   lightning compare --config examples/tables/liu_voc2007.yaml --data.root ~/data/VOCdevkit \
#       --out liu_voc2007 --model.init_from COCO.ckpt
title: "PASCAL VOC 2007"
source: Liu et al., CVPR 2022
recipe: ../ccd_voc2007.yaml
figures: [mAP]
methods:
  standard:
    config: ../ablations/baseline.yaml
  ccd:
    published: {mAP: 95.8}

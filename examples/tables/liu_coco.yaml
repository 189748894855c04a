# Table 1 of Liu et al., CVPR 2022: CCD, and each backbone without it.
#
#   lightning compare --config examples/tables/liu_coco.yaml --data.root ~/data/coco \
#       --out liu_coco
title: "COCO 2014"
source: Liu et al., CVPR 2022, on COCO 2014
recipe:
  - ../ccd_coco.yaml
  - data: {year: 2014, strict_year: true}
figures: [mAP, CP, CR, CF1, OP, OR, OF1,
  top3_CP, top3_CR, top3_CF1, top3_OP, top3_OR, top3_OF1]
methods:
  standard:
    config: ../ablations/baseline.yaml
    published: {mAP: 81.5, CP: 80.4, CR: 72.9, CF1: 76.3, OP: 83.6, OR: 76.7, OF1: 80.0,
      top3_CP: 87.1, top3_CR: 63.6, top3_CF1: 73.5, top3_OP: 89.4, top3_OR: 66.0, top3_OF1: 76.0}
  ccd:
    published: {mAP: 84.0, CP: 87.2, CR: 70.9, CF1: 77.3, OP: 88.8, OR: 74.6, OF1: 81.1,
      top3_CP: 89.7, top3_CR: 63.9, top3_CF1: 72.9, top3_OP: 92.0, top3_OR: 66.5, top3_OF1: 77.2}
  ccd_576:
    config: ../ccd_576.yaml
    published: {mAP: 85.3, CP: 88.3, CR: 73.1, CF1: 80.2, OP: 88.8, OR: 76.3, OF1: 82.1,
      top3_CP: 91.0, top3_CR: 65.2, top3_CF1: 76.0, top3_OP: 92.3, top3_OR: 67.3, top3_OF1: 77.9}
  vit_l:
    config: [../ccd_vit_l.yaml, ../ablations/baseline.yaml]
    published: {mAP: 80.9, CP: 84.6, CR: 67.2, CF1: 74.1, OP: 87.5, OR: 71.1, OF1: 78.5,
      top3_CP: 87.6, top3_CR: 60.9, top3_CF1: 70.0, top3_OP: 91.1, top3_OR: 64.3, top3_OF1: 75.4}
  ccd_vit_l:
    config: ../ccd_vit_l.yaml
    published: {mAP: 85.2, CP: 85.1, CR: 76.0, CF1: 79.3, OP: 84.7, OR: 78.8, OF1: 81.7,
      top3_CP: 89.8, top3_CR: 66.5, top3_CF1: 74.7, top3_OP: 90.5, top3_OR: 68.6, top3_OF1: 78.1}
  swin_b:
    config: [../ccd_swin_b.yaml, ../ablations/baseline.yaml]
    published: {mAP: 88.4, CP: 83.0, CR: 82.4, CF1: 82.2, OP: 83.1, OR: 84.9, OF1: 84.0,
      top3_CP: 89.8, top3_CR: 70.0, top3_CF1: 77.2, top3_OP: 90.6, top3_OR: 71.4, top3_OF1: 79.9}
  ccd_swin_b:
    config: ../ccd_swin_b.yaml
    published: {mAP: 89.1, CP: 84.7, CR: 82.7, CF1: 83.2, OP: 84.1, OR: 85.5, OF1: 84.8,
      top3_CP: 90.8, top3_CR: 70.0, top3_CF1: 77.6, top3_OP: 91.2, top3_OR: 71.8, top3_OF1: 80.4}
  swin_l:
    config: [../ccd_swin_l.yaml, ../ablations/baseline.yaml]
    published: {mAP: 89.5, CP: 87.5, CR: 81.7, CF1: 83.6, OP: 86.8, OR: 84.4, OF1: 85.6,
      top3_CP: 92.1, top3_CR: 70.2, top3_CF1: 78.1, top3_OP: 92.4, top3_OR: 71.7, top3_OF1: 80.8}
  ccd_swin_l:
    config: ../ccd_swin_l.yaml
    published: {mAP: 90.3, CP: 85.9, CR: 84.0, CF1: 84.6, OP: 85.1, OR: 86.4, OF1: 85.7,
      top3_CP: 91.9, top3_CR: 70.9, top3_CF1: 78.8, top3_OP: 92.0, top3_OR: 72.4, top3_OF1: 81.0}

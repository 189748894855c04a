# Table 4 of Liu et al., CVPR 2022.
#
#   lightning compare --config examples/tables/liu_nuswide.yaml --data.root ~/data/nuswide \
#       --out liu_nuswide
title: "NUS-WIDE"
source: Liu et al., CVPR 2022
recipe: ../ccd_nuswide.yaml
figures: [mAP, CF1, OF1]
methods:
  standard:
    config: ../ablations/baseline.yaml
  ccd:
    published: {mAP: 65.1, CF1: 61.3, OF1: 75.0}

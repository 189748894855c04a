# Table 3 of Singh et al., CVPR 2020: the COCO-Stuff models on UnRel, which has three of their biased
# classes. --runs reuses those that singh_coco_stuff.yaml trained.
#
#   lightning compare --config examples/tables/singh_unrel.yaml --data.root ~/data/coco \
#       --out singh_unrel --runs singh_coco_stuff/runs --test_data.root ~/data/unrel
title: "From COCO-Stuff to UnRel"
source: Singh et al., CVPR 2020
recipe:
  - ../singh_coco_stuff.yaml
  - pairs: coco_stuff # The paper's own.
test_data: {root: data/unrel, format: unrel}
figures: [biased_mAP, exclusive_mAP]
methods:
  standard:
    published: {biased_mAP: 42.0}
  cam:
    config: ../methods/cam.yaml
    published: {biased_mAP: 45.3}
  feature_split:
    config: ../methods/feature_split.yaml
    published: {biased_mAP: 52.1}

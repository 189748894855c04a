# Tables 2, 5, 6 and 7 of Singh et al., CVPR 2020. The similarity is multiplied by 100 here.
#
#   lightning compare --config examples/tables/singh_coco_stuff.yaml --data.root ~/data/coco \
#       --out singh_coco_stuff
title: "COCO-Stuff"
source: Singh et al., CVPR 2020
recipe:
  - ../singh_coco_stuff.yaml
  - pairs: coco_stuff # The paper's own.
figures: [exclusive_mAP, cooccur_mAP, non_biased_mAP, mAP, pair_similarity]
methods:
  standard:
    published: {exclusive_mAP: 24.5, cooccur_mAP: 66.2, non_biased_mAP: 75.4, mAP: 57.2, pair_similarity: 21}
  class_balancing:
    config: ../methods/class_balancing.yaml
    published: {exclusive_mAP: 25.0, cooccur_mAP: 66.1}
  remove_labels:
    config: ../methods/remove_labels.yaml
    published: {exclusive_mAP: 25.2, cooccur_mAP: 65.9}
  remove_images:
    config: ../methods/remove_images.yaml
    published: {exclusive_mAP: 28.4, cooccur_mAP: 28.7}
  weighted_loss:
    config: ../methods/weighted_loss.yaml
    published: {exclusive_mAP: 30.4, cooccur_mAP: 60.8}
  negative_penalty:
    config: ../methods/negative_penalty.yaml
    published: {exclusive_mAP: 23.8, cooccur_mAP: 66.1}
  split_biased:
    config: ../methods/split_biased.yaml
    published: {exclusive_mAP: 19.1, cooccur_mAP: 64.3}
  cam:
    config: ../methods/cam.yaml
    published: {exclusive_mAP: 26.4, cooccur_mAP: 64.9, non_biased_mAP: 75.2, mAP: 57.0, pair_similarity: 19}
  feature_split:
    config: ../methods/feature_split.yaml
    published: {exclusive_mAP: 28.8, cooccur_mAP: 66.0, non_biased_mAP: 75.2, mAP: 57.1, pair_similarity: 17}

# Tables 4 and 9 of Singh et al., CVPR 2020. The paper found its pairs on the test animals,
# which overstates their gaps there.
#
#   lightning compare --config examples/tables/singh_awa.yaml --data.root ~/data/awa2 \
#       --out singh_awa
title: "Animals with Attributes"
source: Singh et al., CVPR 2020
recipe:
  - ../singh_awa.yaml
  - pairs: awa # The paper's own.
figures: [exclusive_mAP, cooccur_mAP]
methods:
  standard:
    published: {exclusive_mAP: 19.4, cooccur_mAP: 72.2}
  split_biased:
    config: ../methods/split_biased.yaml
    published: {exclusive_mAP: 19.7, cooccur_mAP: 66.8}
  remove_labels:
    config: ../methods/remove_labels.yaml
    published: {exclusive_mAP: 19.1, cooccur_mAP: 62.9}
  remove_images:
    config: ../methods/remove_images.yaml
    published: {exclusive_mAP: 22.7, cooccur_mAP: 58.3}
  negative_penalty:
    config: ../methods/negative_penalty.yaml
    published: {exclusive_mAP: 19.2, cooccur_mAP: 68.4}
  class_balancing:
    config: ../methods/class_balancing.yaml
    published: {exclusive_mAP: 20.4, cooccur_mAP: 68.4}
  decorrelation:
    config: ../methods/decorrelation.yaml
    published: {exclusive_mAP: 18.4, cooccur_mAP: 70.2}
  feature_split:
    config: ../methods/feature_split.yaml
    published: {exclusive_mAP: 20.8, cooccur_mAP: 72.8}

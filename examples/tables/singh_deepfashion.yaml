# Tables 4 and 8 of Singh et al., CVPR 2020.
#
#   lightning compare --config examples/tables/singh_deepfashion.yaml --data.root ~/data/deepfashion \
#       --out singh_deepfashion
title: "DeepFashion"
source: Singh et al., CVPR 2020
recipe:
  - ../singh_deepfashion.yaml
  - pairs: deepfashion # The paper's own.
figures: [exclusive_top3_recall, cooccur_top3_recall, exclusive_mAP, cooccur_mAP]
methods:
  standard:
    published: {exclusive_top3_recall: 4.9, cooccur_top3_recall: 17.8}
  split_biased:
    config: ../methods/split_biased.yaml
    published: {exclusive_top3_recall: 3.5, cooccur_top3_recall: 14.3}
  remove_labels:
    config: ../methods/remove_labels.yaml
    published: {exclusive_top3_recall: 6.0, cooccur_top3_recall: 20.4}
  remove_images:
    config: ../methods/remove_images.yaml
    published: {exclusive_top3_recall: 4.2, cooccur_top3_recall: 5.4}
  negative_penalty:
    config: ../methods/negative_penalty.yaml
    published: {exclusive_top3_recall: 5.5, cooccur_top3_recall: 18.9}
  class_balancing:
    config: ../methods/class_balancing.yaml
    published: {exclusive_top3_recall: 5.2, cooccur_top3_recall: 19.4}
  feature_split:
    callbacks: [{class_path: FeatureSplit, init_args: {start_epoch: last_stage, alpha_min: 5}}]
    published: {exclusive_top3_recall: 9.2, cooccur_top3_recall: 20.1}

# Tables 5 and 6 of Liu et al., CVPR 2022: CCD's two parts, and its four forms of f_s.
#
#   lightning compare --config examples/tables/liu_ablations.yaml --data.root ~/data/coco \
#       --out liu_ablations
title: "CCD's parts, on COCO 2014"
source: Liu et al., CVPR 2022, on COCO 2014
recipe:
  - ../ccd_coco.yaml
  - data: {year: 2014, strict_year: true}
figures: [mAP, CF1, OF1]
methods:
  standard:
    config: ../ablations/baseline.yaml
    published: {mAP: 81.5, CF1: 76.3, OF1: 80.0}
  intervention:
    config: ../ablations/intervention.yaml
    published: {mAP: 82.5, CF1: 76.2, OF1: 79.7}
  counterfactual:
    config: ../ablations/counterfactual.yaml
    published: {mAP: 82.8, CF1: 76.9, OF1: 80.6}
  ccd:
    published: {mAP: 84.0, CF1: 77.3, OF1: 81.1}
  vit_l:
    config: [../ccd_vit_l.yaml, ../ablations/baseline.yaml]
    published: {mAP: 80.9, CF1: 74.1, OF1: 78.5}
  intervention_vit_l:
    config: [../ccd_vit_l.yaml, ../ablations/intervention.yaml]
    published: {mAP: 84.6, CF1: 78.6, OF1: 81.2}
  counterfactual_vit_l:
    config: [../ccd_vit_l.yaml, ../ablations/counterfactual.yaml]
    published: {mAP: 84.2, CF1: 78.5, OF1: 80.7}
  ccd_vit_l:
    config: ../ccd_vit_l.yaml
    published: {mAP: 85.2, CF1: 79.3, OF1: 81.7}
  ccd_linear:
    config: {model: {head: {class_path: CCDHead, init_args: {fusion: linear}}}}
    published: {mAP: 83.9}
  ccd_concat:
    config: {model: {head: {class_path: CCDHead, init_args: {fusion: concat}}}}
    published: {mAP: 84.4}
  ccd_gate:
    config: {model: {head: {class_path: CCDHead, init_args: {fusion: gate}}}}
    published: {mAP: 84.3}

# Every method of both papers, and ours, on the skewed-VOC benchmark.
# docs/benchmark.md has the results.
#
#   lightning compare --config examples/compare_voc.yaml --data.root ~/data/VOCdevkit --out compared
#
# --only standard,recommended --seed 0 is the short way.
title: Skewed PASCAL VOC
recipe: skewed_voc.yaml
seeds: [0, 1, 2]
methods:
  standard:
  recommended: recommended.yaml
  refit: {refit: true}
  context_offset:
    config: methods/context_offset.yaml
    knob: {trainer.callbacks.strength: [0.25, 0.5, 1]}
  feature_split+context_offset: [methods/feature_split.yaml, methods/context_offset.yaml]
  feature_split: methods/feature_split.yaml
  cam: methods/cam.yaml
  weighted_loss: methods/weighted_loss.yaml
  negative_penalty: methods/negative_penalty.yaml
  class_balancing: methods/class_balancing.yaml
  remove_labels: methods/remove_labels.yaml
  remove_images: methods/remove_images.yaml
  decorrelation:
    callbacks:
      - class_path: AttributeDecorrelation
        init_args:
          start_epoch: last_stage
          weight: 1.0e-4
          groups: # The four kinds of object by which the VOC challenge lists its classes.
            - [person]
            - [bird, cat, cow, dog, horse, sheep]
            - [aeroplane, bicycle, boat, bus, car, motorbike, train]
            - [bottle, chair, diningtable, pottedplant, sofa, tvmonitor]
  split_biased: methods/split_biased.yaml
  # The two causal heads have the settings that small.yaml gives them for short runs.
  interventional:
    config:
      model:
        head:
          class_path: InterventionalHead
          init_args: {tau: 8, bias: prior, init_scale: 0.1}
  ccd:
    config:
      model:
        head:
          class_path: CCDHead
          init_args: {tau: 8, bias: prior, keep_mean_logits: true, init_scale: 0.1}
    callbacks:
      - class_path: ConfounderSnapshot
        init_args: {start_epoch: 2}

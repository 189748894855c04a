# Before and after, on generated scenes, with nothing to download. `make demo` runs it.
#
#   lightning compare --config examples/compare_scenes.yaml --out compared
title: Generated scenes
recipe:
  - singh_scenes.yaml
  - pairs: [[ring, square], [star, triangle]] # Those that the scenes plant.
seeds: [0]
methods:
  standard:
  context_offset: methods/context_offset.yaml
  recommended: recommended.yaml

# Whether ISW overtakes the baseline in a longer run. docs/results.md has its table.
title: ISW at 3,000 steps, from simulated streets
source: idda
targets: [idda, idda-rain, camvid-day, camvid-dusk, kitti]
seeds: [0]
settings: {recipe: paper, backbone: resnet18, steps: 3000, batch_size: 8, crop: 224}
runs:
  baseline: {method: baseline}
  isw: {method: isw}

# Whether ISW helps when only the light changes. docs/results.md has its table.
title: ISW from day to dusk
source: camvid-day
targets: [camvid-day, camvid-dusk, kitti]
seeds: [0]
settings: {recipe: paper, backbone: resnet18, steps: 600, batch_size: 8, crop: 224}
runs:
  baseline: {method: baseline}
  isw: {method: isw}

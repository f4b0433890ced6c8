# All seven methods, on a budget for a CPU. docs/results.md has its table.
title: Seven methods from simulated streets
source: idda
targets: [idda, idda-rain, camvid-day, camvid-dusk, kitti]
seeds: [0, 1, 2]
settings: {recipe: paper, backbone: resnet18, steps: 200, batch_size: 8, crop: 160}
runs:
  baseline: {method: baseline}
  ibn: {method: ibn}
  sw: {method: sw}
  iternorm: {method: iternorm}
  iw: {method: iw}
  irw: {method: irw}
  isw: {method: isw}

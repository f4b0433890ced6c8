title: "Table 1: from GTAV"
source: gtav
targets: [cityscapes, bdd100k, mapillary, synthia, gtav]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-isw}
runs:
  baseline: {method: baseline}
  sw: {method: sw}
  ibn: {method: ibn}
  iternorm: {method: iternorm}
  iw: {recipe: gtav-iw}
  irw: {recipe: gtav-irw}
  isw: {}
paper:
  baseline: [28.95, 25.14, 28.18, 26.23, 73.45]
  sw: [29.91, 27.48, 29.71, 27.61, 73.50]
  ibn: [33.85, 32.30, 37.75, 27.90, 72.90]
  iternorm: [31.81, 32.70, 33.88, 27.07, 73.19]
  iw: [33.21, 32.67, 37.35, 27.57, 72.06]
  irw: [33.57, 33.18, 38.42, 27.29, 71.96]
  isw: [36.58, 35.20, 40.33, 28.30, 72.10]

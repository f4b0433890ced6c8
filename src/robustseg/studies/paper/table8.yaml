title: "Table 8: the margin of IRW"
source: gtav
targets: [cityscapes, bdd100k, mapillary, synthia, gtav]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-irw}
runs:
  baseline: {method: baseline}
  irw margin=1/16: {margin: 1/16}
  irw margin=1/32: {margin: 1/32}
  irw margin=1/64: {margin: 1/64}
  irw margin=1/128: {margin: 1/128}
  irw margin=1/256: {margin: 1/256}
  iw: {recipe: gtav-iw}
paper:
  baseline: [28.95, 25.14, 28.18, 26.23, 73.45]
  irw margin=1/16: [32.49, 32.53, 37.51, 27.77, 72.18]
  irw margin=1/32: [33.30, 33.17, 38.03, 27.43, 71.96]
  irw margin=1/64: [33.57, 33.18, 38.42, 27.29, 71.96]
  irw margin=1/128: [32.85, 32.40, 37.36, 27.43, 72.21]
  irw margin=1/256: [32.45, 32.32, 37.93, 27.48, 72.12]
  iw: [33.21, 32.67, 37.35, 27.57, 72.06]

title: "Table 9: the weight of the whitening loss"
source: gtav
targets: [cityscapes, bdd100k, mapillary, synthia, gtav]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-isw}
runs:
  baseline: {method: baseline}
  isw weight=0.4: {whitening_weight: 0.4}
  isw weight=0.6: {whitening_weight: 0.6}
  isw weight=0.8: {whitening_weight: 0.8}
paper:
  baseline: [28.95, 25.14, 28.18, 26.23, 73.45]
  isw weight=0.4: [35.60, 34.07, 38.98, 28.10, 71.96]
  isw weight=0.6: [36.58, 35.20, 40.33, 28.30, 72.10]
  isw weight=0.8: [35.73, 34.01, 39.69, 27.44, 71.96]

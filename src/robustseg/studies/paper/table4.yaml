title: "Table 4: from GTAV and SYNTHIA"
source: [gtav, synthia]
targets: [cityscapes, bdd100k, mapillary, gtav, synthia]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-synthia}
runs:
  baseline: {method: baseline}
  ibn: {method: ibn}
  isw: {}
paper:
  baseline: [35.46, 25.09, 31.94, 68.48, 67.99]
  ibn: [35.55, 32.18, 38.09, 69.72, 66.90]
  isw: [37.69, 34.09, 38.49, 68.26, 68.77]

title: "Table 7: the number of clusters"
source: gtav
targets: [cityscapes, bdd100k, mapillary, synthia, gtav]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-isw}
runs:
  baseline: {method: baseline}
  isw k=2: {clusters: 2}
  isw k=3: {clusters: 3}
  isw k=5: {clusters: 5}
  isw k=10: {clusters: 10}
  isw k=20: {clusters: 20}
  iw: {recipe: gtav-iw}
paper:
  baseline: [28.95, 25.14, 28.18, 26.23, 73.45]
  isw k=2: [35.46, 35.00, 39.38, 27.70, 72.08]
  isw k=3: [36.58, 35.20, 40.33, 28.30, 72.10]
  isw k=5: [34.84, 33.58, 39.25, 27.52, 72.31]
  isw k=10: [33.58, 33.76, 38.96, 27.68, 72.24]
  isw k=20: [33.66, 33.29, 38.70, 27.47, 72.10]
  iw: [33.21, 32.67, 37.35, 27.57, 72.06]

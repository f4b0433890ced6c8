title: "Table 2: from Cityscapes"
source: cityscapes
targets: [bdd100k, mapillary, gtav, synthia, cityscapes]
protocol: paper
mean: reference_miou
settings: {recipe: cityscapes-isw}
runs:
  baseline: {method: baseline}
  sw: {method: sw}
  ibn: {method: ibn}
  iternorm: {method: iternorm}
  iw: {recipe: cityscapes-iw}
  irw: {recipe: cityscapes-irw}
  isw: {}
paper:
  baseline: [44.96, 51.68, 42.55, 23.29, 77.51]
  sw: [48.49, 55.82, 44.87, 26.10, 77.30]
  ibn: [48.56, 57.04, 45.06, 26.14, 76.55]
  iternorm: [49.23, 56.26, 45.73, 25.98, 76.02]
  iw: [48.19, 58.90, 45.21, 25.81, 76.06]
  irw: [48.67, 59.20, 45.64, 26.05, 76.13]
  isw: [50.73, 58.64, 45.00, 26.20, 76.41]

title: "Table 3: small backbones from GTAV"
source: gtav
targets: [cityscapes, bdd100k, mapillary, synthia, gtav]
protocol: paper
mean: reference_miou
settings: {recipe: gtav-shufflenetv2}
runs:
  shufflenetv2 baseline: {method: baseline}
  shufflenetv2 ibn: {method: ibn}
  shufflenetv2 isw: {}
  mobilenetv2 baseline: {recipe: gtav-mobilenetv2, baseline: mobilenetv2 baseline, method: baseline}
  mobilenetv2 ibn: {recipe: gtav-mobilenetv2, baseline: mobilenetv2 baseline, method: ibn}
  mobilenetv2 isw: {recipe: gtav-mobilenetv2, baseline: mobilenetv2 baseline}
paper:
  shufflenetv2 baseline: [25.56, 22.17, 28.60, 23.33, 66.47]
  shufflenetv2 ibn: [27.10, 31.82, 34.89, 25.56, 65.44]
  shufflenetv2 isw: [30.98, 32.06, 35.31, 24.31, 64.99]
  mobilenetv2 baseline: [25.92, 25.73, 26.45, 24.03, 68.12]
  mobilenetv2 ibn: [30.14, 27.66, 27.07, 24.98, 67.66]
  mobilenetv2 isw: [30.86, 30.05, 30.67, 24.43, 67.48]

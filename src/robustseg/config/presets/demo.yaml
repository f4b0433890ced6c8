# A narrow ResNet with ISW from random weights, on small crops: about a minute on two slow cores
recipe: paper
backbone: resnet10-narrow
weights: none
aux_weight: 0
optimiser: adamw
steps: 200
batch_size: 6
crop: 80
scale: [0.75, 1.25]
lr: 0.01

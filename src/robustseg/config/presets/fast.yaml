# DINOv2-S on 200,000 pixels: between the default and `edge` in speed and accuracy
backbone: dinov2-small
resize: 200000

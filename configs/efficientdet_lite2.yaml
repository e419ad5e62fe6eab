recipe: EfficientDet
image_size: 448
anchor_scale: 3
mean_rgb: 127
stddev_rgb: 128

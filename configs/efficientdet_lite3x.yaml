recipe: EfficientDet
image_size: 640
anchor_scale: 3
mean_rgb: 127
stddev_rgb: 128

recipe: EfficientDet
image_size: 512
mean_rgb: 127
stddev_rgb: 128

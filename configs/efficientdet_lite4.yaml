recipe: EfficientDet
image_size: 640
mean_rgb: 127
stddev_rgb: 128

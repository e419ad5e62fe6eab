recipe: EfficientDet
image_size: 1024

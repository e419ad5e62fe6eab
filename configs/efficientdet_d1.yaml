recipe: EfficientDet
image_size: 640

recipe: EfficientDet
image_size: 512

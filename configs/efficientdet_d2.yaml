recipe: EfficientDet
image_size: 768

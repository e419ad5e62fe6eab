recipe: EfficientDet
image_size: 896

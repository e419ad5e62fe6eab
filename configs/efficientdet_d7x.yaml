recipe: EfficientDet
image_size: 1536
max_level: 8

recipe: EfficientDet
image_size: 1536
anchor_scale: 5

recipe: MaskRCNN
resize: square
image_size: 1024

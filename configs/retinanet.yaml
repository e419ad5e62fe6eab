recipe: RetinaNet
image_size: 640

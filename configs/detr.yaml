# Boxes are fractions of the image without its padding. Classes keep the dataset's numbers.
recipe: Detection
style: detr
image_size: [800, 1333]
box_format: cxcywh
normalized_boxes: true
pixel_mask: true

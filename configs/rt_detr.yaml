recipe: Detection
style: rt_detr
image_size: 640
box_format: cxcywh
normalized_boxes: true
mean_rgb: 0
stddev_rgb: 255

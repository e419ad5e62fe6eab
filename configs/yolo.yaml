# Ultralytics' defaults. For instance masks, add keep: [masks] and mask_stride: 4.
recipe: Detection
style: yolo
image_size: 640
box_format: cxcywh
normalized_boxes: true
mean_rgb: 0
stddev_rgb: 255
max_instances_per_image: 300

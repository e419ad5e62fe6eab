base: yolo
image_size: 1024
keep: [quads]
max_instances_per_image: 2000

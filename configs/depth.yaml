# Crops from frames of 480 x 640, as for NYU Depth. A scale jitter would change how far things look.
recipe: Segmentation
task: depth
image_size: [416, 544]
short_side: 480
jitter_min: 1
jitter_max: 1

# Large-scale jitter on a canvas of 1024, as Mask2Former trains on COCO.
recipe: Segmentation
task: panoptic
image_size: 1024
resize: fit
jitter_min: 0.1

# The later tensorflow/tpu reader: fit the whole image and pad, with no jitter.
base: mask_rcnn
resize: fit

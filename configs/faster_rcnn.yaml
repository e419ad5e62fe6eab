# Mask R-CNN without masks: none is decoded, and the dataset needs none.
base: mask_rcnn
include_mask: false

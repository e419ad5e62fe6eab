# MLPerf v0.5: the short side is 800, and the long one is cut at 1333. Landscape and portrait have their own steps.
recipe: MaskRCNN
resize: short_crop
image_size: [896, 1408]
gt_mask_size: 224
skip_crowd_during_training: false

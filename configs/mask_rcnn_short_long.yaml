# MLPerf v0.6: at most 800 by 1333. Landscape and portrait have their own steps.
# For its image layout, add merge_rows: true, space_to_depth: 2 and layout: HWNC.
recipe: MaskRCNN
resize: short_long
image_size: [832, 1344]

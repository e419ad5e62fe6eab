# Habana's batches: labels by row, column and shape, and pixels of about 0..1.
base: ssd
mean_rgb: 0
stddev_rgb: 255
label_order: cell_major

# MLPerf v0.6's training batches for more than 8 images a host. Pixels are about 0..1, for a model that normalises.
base: ssd
mean_rgb: 0
stddev_rgb: 255
dtype: bfloat16
space_to_depth: 2
layout: HWCN
transpose_labels: true

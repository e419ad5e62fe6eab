# Semantic segmentation: a scale jitter of 0.5 to 2, and crops of 512 that no one class fills.
recipe: Segmentation

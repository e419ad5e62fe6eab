# Two global views of 224 and eight local ones of 96.
recipe: MultiView
area_range: [0.4, 1]
num_local_views: 8
color_jitter: [0.4, 0.4, 0.2, 0.1]
blur_probabilities: [1, 0.1]
solarize_probabilities: [0, 0.2]

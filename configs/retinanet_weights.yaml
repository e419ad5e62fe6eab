# Per-anchor weights and counts, with the paper's ignore band.
base: retinanet_fit
anchor_weights: true
matched_threshold: 0.5
unmatched_threshold: 0.4

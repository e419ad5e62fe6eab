# GANSynth's published model: mel bands and instantaneous frequency, at high frequency resolution.
recipe: Spectrogram
spec_shape: [128, 1024]

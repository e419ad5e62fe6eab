# GANSynth's other models: twice the frames, and half the bands.
recipe: Spectrogram
spec_shape: [256, 512]

# Two views of 224, with strong colour jitter, grey and blur.
recipe: MultiView

# Images at their own size, padded to one of at most 8 shapes.
recipe: Classification
image_size: null

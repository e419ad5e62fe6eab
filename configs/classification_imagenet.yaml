# A random resized crop and a flip in training; the central 224 of a short side of 256 in evaluation.
recipe: Classification

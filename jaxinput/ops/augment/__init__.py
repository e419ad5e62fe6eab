"""Detection augmentation on uint8 RGB images and float32 boxes, which are fractions of the image.

No function here writes to its arguments, unless it says so.
"""

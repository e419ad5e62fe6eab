# Bicubic crops, RandAugment, random erasing, MixUp and CutMix, with soft labels.
recipe: DeiT
repeated_augmentation: 3

"""TFRecord and ArrayRecord files. TFDS folders and converted datasets are read through the same parts."""

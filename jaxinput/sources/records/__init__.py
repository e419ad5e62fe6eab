"""TFRecord and ArrayRecord files. TFDS folders and converted datasets are read through the same parts."""

from jaxinput.sources.records.discovery import open, recognises

__all__ = ["open", "recognises"]

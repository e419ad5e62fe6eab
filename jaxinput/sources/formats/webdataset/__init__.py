"""WebDataset: tar files in which the members of one name are a sample."""

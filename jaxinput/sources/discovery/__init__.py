"""Finds a dataset in its files. All formats share this listing, and these rules for splits, classes and names."""

"""Indexes: what is learnt from one pass over a dataset, and where it is kept."""

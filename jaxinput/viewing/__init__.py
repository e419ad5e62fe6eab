"""Draws batches as the model gets them, and tells how well the anchors fit the data."""

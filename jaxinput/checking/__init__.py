"""Finds a dataset's bad records before training does."""

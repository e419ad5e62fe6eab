"""Hugging Face: Parquet shards, `datasets.Dataset` objects, and image folders with metadata."""

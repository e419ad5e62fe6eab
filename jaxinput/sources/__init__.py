"""Storage into examples, a file per format."""

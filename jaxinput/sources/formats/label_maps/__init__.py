"""Images with label maps or depth in image files of their own."""

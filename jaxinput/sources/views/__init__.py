"""Views: sources made of another source, which read no image to be made."""

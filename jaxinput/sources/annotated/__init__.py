"""What the formats made of loose image files and annotation files share."""

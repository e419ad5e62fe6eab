"""COCO and LVIS JSON."""

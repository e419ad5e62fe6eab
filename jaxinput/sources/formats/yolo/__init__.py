"""YOLO label files, as Ultralytics and Darknet lay them out."""

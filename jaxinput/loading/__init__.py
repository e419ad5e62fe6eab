"""From a step number to a sharded batch. Nothing here knows of boxes or anchors."""

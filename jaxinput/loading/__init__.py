"""From a step number to a sharded batch."""

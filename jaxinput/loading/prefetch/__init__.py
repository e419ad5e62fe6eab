"""Builds batches ahead of the program, in threads and worker processes. None of it can change a batch."""

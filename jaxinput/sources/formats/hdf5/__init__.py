"""HDF5 files of clips or images."""

"""The parts of the HDF5 source: which datasets to take, where their bytes lie, and the index of both."""

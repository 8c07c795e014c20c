"""Zarr and HDF5: arrays to and from bytes."""

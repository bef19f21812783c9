"""Checkpoints and executables, both HDF5 files (see docs/formats.md).

Sessions import only `errors`, `identity` and `optimizer_state`, which do not load h5py, until they use a file.
"""

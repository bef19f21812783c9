"""Writing files whole or not at all, the HDF5 container, and how values are stored."""

"""Saving and restoring sessions (see docs/formats.md). Importing the package itself loads no h5py."""

"""The host's arrays: large copies, and placeholders for weights that are left out."""

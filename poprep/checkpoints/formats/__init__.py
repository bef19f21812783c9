"""The formats of other libraries, which hold tensors and little else."""

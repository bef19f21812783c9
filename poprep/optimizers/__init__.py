"""Optimizers, as arithmetic on one weight."""

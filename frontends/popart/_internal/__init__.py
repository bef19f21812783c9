"""Upstream's private modules, as far as public programs use them."""

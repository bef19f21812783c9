"""Ops that rearrange, cut, gather and scatter tensors."""

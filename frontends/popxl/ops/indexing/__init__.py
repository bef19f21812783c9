"""Ops that reshape, slice, gather and resample."""

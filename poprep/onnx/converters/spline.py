"""Spline convolution over graphs."""

from __future__ import annotations

from ipusim.ops.spline import SplineBasis, SplineWeighting
from ipusim.value import Value
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts


@converts("SplineBasis", domain=GRAPHCORE)
def spline_basis(node: OnnxNode, coordinates: Value, sizes: Value, is_open: Value) -> tuple[Value, ...]:
    return SplineBasis(node["degree"]).apply(coordinates, sizes, is_open)


@converts("SplineWeighting", domain=GRAPHCORE)
def spline_weighting(node: OnnxNode, x: Value, weights: Value, basis: Value, indices: Value) -> Value:
    return SplineWeighting()(x, weights, basis, indices)

"""The two halves of SplineCNN's convolution over the edges of a graph. As in PopART, they have no gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Op
from ipusim.types import INT32, TensorType, check, check_float, check_same_dtype

_POLYNOMIALS = {
    1: np.array([[1, -1], [0, 1]]),
    2: np.array([[1, -2, 1], [1, 2, -2], [0, 0, 1]]) / 2,
    3: np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6,
}
"""By degree, the uniform B-splines that are non-zero between two knots, as coefficients of rising powers."""


class SplineBasis(Op):
    """For each edge, the `(degree + 1) ** dimensions` non-zero B-spline products at its coordinates, and the index of
    the weight that belongs to each. The first dimension varies fastest."""

    degree: int

    def infer(self, coordinates: TensorType, sizes: TensorType, is_open: TensorType) -> tuple[TensorType, TensorType]:
        check_float(coordinates)
        check(self.degree in _POLYNOMIALS, f"The degree of a spline must be 1, 2 or 3, but it is {self.degree}.")
        check(coordinates.rank == 2, "The pseudo-coordinates must have shape [edges, dimensions].")
        edges, dimensions = coordinates.shape
        check(
            all(t.shape == (dimensions,) and t.dtype.kind in "iub" for t in (sizes, is_open)),
            f"The kernel sizes and the open-spline flags must each be {dimensions} integers, one for each dimension.",
        )
        basis = coordinates.with_shape((edges, (self.degree + 1) ** dimensions))
        return basis, basis.with_dtype(INT32)

    def run_row(self, coordinates: np.ndarray, sizes: np.ndarray, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges, powers = len(coordinates), np.arange(self.degree + 1)
        basis, indices, stride = np.ones((edges, 1)), np.zeros((edges, 1), np.intp), 1
        for along, size, opened in zip(coordinates.T, sizes.tolist(), is_open.tolist()):
            knot, fraction = np.divmod(along[:, None] * (size - self.degree * bool(opened)), 1)
            values = fraction**powers @ _POLYNOMIALS[self.degree].T
            places = (knot.astype(np.intp) + powers) % size * stride
            shape = (edges, len(powers) * basis.shape[1])
            basis = (values[:, :, None] * basis[:, None]).reshape(shape)
            indices = (places[:, :, None] + indices[:, None]).reshape(shape)
            stride *= size
        return basis, indices


class SplineWeighting(Op):
    """For each edge, its features times the blend of weight matrices that `SplineBasis` chose for it."""

    def infer(self, x: TensorType, weights: TensorType, basis: TensorType, indices: TensorType) -> TensorType:
        check_float(x)
        check_same_dtype(x, weights, basis)
        fits = x.rank == 2 and weights.rank == 3 and weights.shape[1] == x.shape[1]
        check(fits, "Expected features [edges, inputs] and weights [kernel size, inputs, outputs].")
        fits = basis.rank == 2 and basis.shape == indices.shape and basis.shape[0] == x.shape[0]
        check(fits and indices.dtype.kind in "iu", "Expected a basis and integer indices, both [edges, splines].")
        return x.with_shape((x.shape[0], weights.shape[2]))

    def run_row(self, x: np.ndarray, weights: np.ndarray, basis: np.ndarray, indices: np.ndarray) -> np.ndarray:
        y = np.zeros((len(x), weights.shape[2]), x.dtype)
        for index in np.unique(indices):
            if not 0 <= index < len(weights):
                raise poplar_application_runtime_error(f"A spline names weight {index} of {len(weights)}.")
            chosen = indices == index
            edges = np.flatnonzero(chosen.any(1))
            y[edges] += (basis[edges] * chosen[edges]).sum(1, keepdims=True) * (x[edges] @ weights[index])
        return y

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[1] * inputs[2].shape[1]

"""Discrete Fourier transforms. The last axis holds a real number, or a complex one as its real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import widened
from ipusim.ops.padding import pad
from ipusim.types import TensorType, check, check_axis, check_float
from ipusim.value import Value, constant


class Fourier(Op):
    """The transform of complex numbers along `axis`. As in NumPy, the inverse divides by the length."""

    axis: int
    inverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        check(x.shape[-1] == 2 and self.axis < x.rank - 1, f"Expected complex numbers along the last axis of {x}.")
        return x

    def run_row(self, x: np.ndarray) -> np.ndarray:
        numbers = x.view(np.result_type(x.dtype, np.complex64))
        y = (np.fft.ifft if self.inverse else np.fft.fft)(numbers, axis=self.axis)
        return np.concatenate([y.real, y.imag], -1).astype(x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        length = x.shape[self.axis]
        return Fourier(self.axis, not self.inverse)(dy) * (1 / length if self.inverse else length)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """The usual count for a fast transform: 5 n log2(n) for n complex numbers."""
        return 5 * inputs[0].size // 2 * math.ceil(math.log2(inputs[0].shape[self.axis]))


def fourier(x: Value, axis: int, length: int | None = None, inverse: bool = False, onesided: bool = False) -> Value:
    """As NumPy's `fft` and `ifft` with `n=length`, or with `onesided` as its `rfft` and `irfft`."""
    check(
        x.shape[-1:] in ((1,), (2,)) and 0 <= axis < x.rank - 1,
        f"The last axis of {x.type} must have length 1 (real) or 2 (complex), and cannot be the axis to transform.",
    )
    check(
        not onesided or x.shape[-1] == 1 + inverse,
        f"A one-sided transform takes real numbers, and its inverse complex ones, but got {x.type}.",
    )
    to_real = onesided and inverse
    if length is None:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    check(length > 0, f"The length of a Fourier transform must be positive, but it is {length}.")
    signal, bins = widened(x), length // 2 + 1
    if to_real:  # Each bin also stands for its absent mirror image, except the first and an even length's last.
        counts = np.where(2 * np.arange(bins) % length, 2, 1).astype(signal.dtype)
        signal = _fitted(signal, axis, bins, 2) * constant(counts.reshape(bins, *(1,) * (x.rank - 1 - axis)))
    y = Fourier(axis, inverse)(_fitted(signal, axis, length, 2))
    if onesided:
        y = _fitted(y, axis, length, 1) if inverse else _fitted(y, axis, bins, 2)
    return y.astype(x.dtype)


def _fitted(x: Value, axis: int, length: int, parts: int) -> Value:
    """Crop, or pad with zeros, so that `axis` has this length and the last axis this many parts."""
    wanted = {axis: length, x.rank - 1: parts}
    return pad(x, [(0, wanted.get(other, now) - now) for other, now in enumerate(x.shape)])

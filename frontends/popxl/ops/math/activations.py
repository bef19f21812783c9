"""Activation functions. A trailing `_` means in place."""

from __future__ import annotations

import math
import warnings

from ipusim.ops.activation import Relu, Swish, Tanh
from ipusim.ops.gelu import Gelu, GeluErf
from ipusim.ops.softmax import Softmax
from popxl.building import apply, apply_in_place
from popxl.ops.math.rules import through_floats
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor

__all__ = ["gelu", "gelu_", "geluerf", "geluerf_", "relu", "relu_", "softmax", "swish", "swish_", "tanh"]


def relu(t: Tensor) -> Tensor:
    """Replace the negative elements with 0."""
    return apply(Relu(), t=t)


def relu_(t: Tensor) -> Tensor:
    """Like `relu`, but in place."""
    return apply_in_place(Relu(), t=t)


def gelu(t: Tensor) -> Tensor:
    """Apply GELU in its tanh approximation. `geluerf` is the exact form."""
    return apply(through_floats(Gelu()), t=t)


def gelu_(t: Tensor) -> Tensor:
    """Like `gelu`, but in place."""
    return apply_in_place(through_floats(Gelu()), t=t)


def geluerf(t: Tensor) -> Tensor:
    """Apply GELU in its exact form, `t * (1 + erf(t / sqrt(2))) / 2`."""
    return apply(through_floats(GeluErf()), t=t)


def geluerf_(t: Tensor) -> Tensor:
    """Like `geluerf`, but in place."""
    return apply_in_place(through_floats(GeluErf()), t=t)


def swish(t: Tensor) -> Tensor:
    """Return `t * sigmoid(t)`, also known as SiLU."""
    return apply(through_floats(Swish()), t=t)


def swish_(t: Tensor) -> Tensor:
    """Like `swish`, but in place."""
    return apply_in_place(through_floats(Swish()), t=t)


def tanh(t: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return apply(through_floats(Tanh()), t=t)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalise over `axis` and all the axes after it together, as upstream and ONNX's opset 11 do.

    That differs from PyTorch unless `axis` is the last, so the first such call in an Ir gives a warning.
    """
    axis = handle_negative_axis(t, axis)
    flat = (*t.shape[:axis], math.prod(t.shape[axis:]))
    if math.prod(t.shape[axis + 1 :]) > 1 and not t.ir._has_warned_of_softmax:
        t.ir._has_warned_of_softmax = True
        warnings.warn(
            f"softmax with axis={axis} on the shape {t.shape} normalises axes {axis} to {t.rank - 1} together, as on "
            "an IPU. To normalise one axis alone, transpose it to the end first.",
            stacklevel=2,
        )
    return apply(lambda x: through_floats(Softmax(axis))(x.reshape(flat)).reshape(x.shape), t=t)

"""Complex tensors inside `forward`, as in spectrograms and rotary embeddings.

A device has no complex type. So each complex tensor is a view of a real one, its parts, with a last axis of length 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ipusim.ops.fourier import fourier
from poptorch._recording.memory import Alias
from poptorch._torch_internals import returns_view
from poptorch._trees import tensors_of
from poptorch.poptorch_core import Error

if TYPE_CHECKING:
    from poptorch._recording.dispatch import Dispatcher

aten = torch.ops.aten
_Pair = tuple[Any, Any]
"""The real and the imaginary part, each a tensor or a number."""

_MAKERS = {"complex", "polar", "view_as_complex", "_fft_r2c"}
_LINEAR = set(str.split("_unsafe_view clone flip index index_select mean neg repeat roll sum"))
"""These treat each part alike."""
_TRANSFORMS = {"_fft_c2c", "_fft_c2r", "_fft_r2c"}


def _sum(a: _Pair, b: _Pair, alpha: float = 1) -> _Pair:
    return a[0] + alpha * b[0], a[1] + alpha * b[1]


def _product(a: _Pair, b: _Pair) -> _Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _quotient(a: _Pair, b: _Pair) -> _Pair:
    square = b[0] * b[0] + b[1] * b[1]
    return _product(a, (b[0] / square, -b[1] / square))


def _polar(radius: Tensor, angle: Tensor) -> _Pair:
    return radius * angle.cos(), radius * angle.sin()


_ELEMENTWISE: dict[str, Callable[..., _Pair | Tensor]] = {
    "_conj": lambda z: (z[0], -z[1]),
    "_conj_physical": lambda z: (z[0], -z[1]),
    "abs": lambda z: torch.linalg.vector_norm(torch.stack(z), dim=0),  # Unlike a square root, it has a gradient at 0.
    "add": _sum,
    "angle": lambda z: torch.atan2(z[1], z[0]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "div": _quotient,
    "exp": lambda z: _polar(z[0].exp(), z[1]),
    "mul": _product,
    "polar": lambda radius, angle: _polar(radius[0], angle[0]),
    "sub": lambda a, b, alpha=1: _sum(a, b, -alpha),
}


def _is_complex(op: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Tell whether the op takes or makes complex numbers."""
    return op.overloadpacket.__name__ in _MAKERS or any(
        isinstance(x, complex) or (isinstance(dtype := getattr(x, "dtype", x), torch.dtype) and dtype.is_complex)
        for x in (*args, *kwargs.values())
    )


def record(dispatcher: Dispatcher, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Record the op as ops on real tensors. Return NotImplemented if it is real, is on constants, or has no rule."""
    if not _is_complex(op, args, kwargs):
        return NotImplemented
    recorder, name = dispatcher.recorder, op.overloadpacket.__name__
    variables = [x for x in tensors_of(args) if not recorder.is_constant(x)]
    if not variables or any(x.is_complex() and recorder.alias(x).view is not _refuse for x in variables):
        return NotImplemented
    if any(argument.is_out for argument in op._schema.arguments):
        return NotImplemented
    if torch.Tag.inplace_view in op.tags and name in ("transpose_", "squeeze_", "unsqueeze_"):
        before = _parts(dispatcher, args[0])
        return _bind(dispatcher, op(*args, **kwargs), _same_view(dispatcher, before, args[0]))
    if name == "view_as_complex":
        return _bind(dispatcher, op(*args), args[0])
    if name in ("view_as_real", "detach"):
        parts = _parts(dispatcher, args[0])
        with dispatcher:
            parts = (aten.detach if name == "detach" else aten.alias)(parts)
        return _bind(dispatcher, op(*args), parts) if name == "detach" else parts
    if returns_view(op) and name != "_conj" and op is not aten.view.dtype:
        result, whole = op(*args, **kwargs), _parts(dispatcher, args[0])
        for view in tensors_of(result):
            _bind(dispatcher, view, _same_view(dispatcher, whole, view))
        return result
    result = _computed(dispatcher, op, args, kwargs)
    if not isinstance(result, tuple):
        return result
    with dispatcher:
        parts = torch.stack(torch.broadcast_tensors(*result), -1)
    return _bind(dispatcher, aten.view_as_complex(parts), parts)


def _computed(dispatcher: Dispatcher, op: Any, args: Sequence[Any], kwargs: Any) -> _Pair | Tensor:
    name = op.overloadpacket.__name__
    if name in _ELEMENTWISE:
        pairs = [_pair(dispatcher, x) for x in args]
        with dispatcher:
            return _ELEMENTWISE[name](*pairs, **kwargs)
    if name in _TRANSFORMS and not args[0].is_complex():
        return _transformed(dispatcher, name, (args[0],), *args[1:])
    if not isinstance(args[0], Tensor):
        return NotImplemented
    real, imaginary = _pair(dispatcher, args[0])
    if name in _TRANSFORMS:
        return _transformed(dispatcher, name, (real, imaginary), *args[1:])
    with dispatcher:
        if name == "_to_copy" and (dtype := kwargs.get("dtype") or args[0].dtype).is_complex:
            return real.to(dtype.to_real()), (torch.zeros_like(real) + imaginary).to(dtype.to_real())
        if (name in _LINEAR and not kwargs.get("dtype")) or (name == "constant_pad_nd" and not any(args[2:])):
            return op(real, *args[1:], **kwargs), op(imaginary, *args[1:], **kwargs)
    return NotImplemented


def _transformed(
    dispatcher: Dispatcher, name: str, pair: Sequence[Tensor], axes: Sequence[int], normalisation: int, option: int
) -> _Pair | Tensor:
    """`option` is whether the transform is one-sided from real, forward from complex, or its last length to real."""
    inverse = name == "_fft_c2r" or (name == "_fft_c2c" and not option)
    lengths = {axis: pair[0].shape[axis] for axis in axes} | ({axes[-1]: option} if name == "_fft_c2r" else {})
    with dispatcher:
        parts = torch.stack(list(pair), -1)
    for axis in axes if inverse else reversed(axes):
        onesided = axis == axes[-1] and name != "_fft_c2c" and bool(option)
        build = partial(fourier, axis=axis, length=lengths[axis], inverse=inverse, onesided=onesided)
        parts = dispatcher.recorder.emit("Fourier", build, parts)
    # PyTorch divides by the size to the power 0, 1/2 or 1. Our inverse has divided by it once already.
    factor = math.prod(lengths.values()) ** (inverse - normalisation / 2)
    with dispatcher:
        parts = (parts * factor).to(pair[0].dtype)
        return parts.squeeze(-1) if name == "_fft_c2r" else parts.unbind(-1)


def _pair(dispatcher: Dispatcher, x: Any) -> _Pair:
    if not isinstance(x, Tensor):
        return x.real, x.imag
    if not x.is_complex():
        return x, 0
    parts = _parts(dispatcher, x)
    with dispatcher:
        return parts.unbind(-1)


def _parts(dispatcher: Dispatcher, z: Tensor) -> Tensor:
    if dispatcher.recorder.is_constant(z):
        return aten.view_as_real(z.resolve_conj()).clone()
    parent = dispatcher.recorder.alias(z).parent
    assert parent
    return parent.tensor


def _same_view(dispatcher: Dispatcher, whole: Tensor, view: Tensor) -> Tensor:
    """Return the parts of a complex view, given the parts of what it is a view of."""
    like = aten.view_as_real(view)
    with dispatcher:
        return whole.as_strided(like.shape, like.stride(), like.storage_offset())


def _bind(dispatcher: Dispatcher, z: Tensor, parts: Tensor) -> Tensor:
    parent = dispatcher.recorder.alias(parts)
    return dispatcher.recorder.add(Alias(z, parent.memory, parent, _refuse)).tensor


def _refuse(parts: Any) -> NoReturn:
    raise Error("A device has no complex type, so only `forward` itself can use one. Pass it to torch.view_as_real.")

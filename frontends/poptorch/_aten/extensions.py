"""The C++ ops of torch_scatter and torch_spline_conv, in PyTorch's own ops. Their kernels would need the data."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _prepared(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> tuple[Tensor, Tensor]:
    """Return the index with the source's shape, and the tensor to scatter into."""
    dim %= src.dim()
    index = index.reshape((1,) * dim + (-1,)) if index.dim() == 1 else index
    index = index.reshape(index.shape + (1,) * (src.dim() - index.dim())).expand_as(src).long()
    if out is None:
        size = int(index.max()) + 1 if size is None else size
        out = src.new_zeros((*src.shape[:dim], size, *src.shape[dim + 1 :]))
    return index, out


def _scatter_mul(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    index, target = _prepared(src, index, dim, out, size)
    result = (target + 1 if out is None else target.clone()).scatter_reduce(dim, index, src, "prod")
    return result if out is None else out.copy_(result)


def _scatter_extreme(
    reduction: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, Tensor]:
    """Also return where each extreme first lies, which alone gets the gradient. With none, that is past the end."""
    index, target = _prepared(src, index, dim, out, size)
    length, values, target = src.shape[dim], src.detach(), target.detach().clone()
    extremes = target.scatter_reduce(dim, index, values, reduction, include_self=out is not None)
    wins = values == extremes.gather(dim, index)
    if out is not None:
        wins &= values != target.gather(dim, index)
    positions = torch.arange(length).reshape((length,) + (1,) * (src.dim() - 1 - dim % src.dim()))
    first = torch.full(target.shape, length).scatter_reduce(dim, index, torch.where(wins, positions, length), "amin")
    result = torch.where(first < length, src.gather(dim, first.clamp(max=length - 1)), extremes)
    return result if out is None else out.copy_(result), first


def _b_splines(t: Tensor, degree: int) -> list[Tensor]:
    """The uniform B-splines that are not zero within an interval, at the share `t` of it, by de Boor's recursion."""
    splines = [torch.ones_like(t)]
    for n in range(1, degree + 1):
        pairs = enumerate(itertools.pairwise([0, *splines, 0]))
        splines = [((t + n - k) * before + (k + 1 - t) * after) / n for k, (before, after) in pairs]
    return splines


def _spline_basis(pseudo: Tensor, kernel_size: Tensor, is_open: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    """For each edge, the products of one spline for each coordinate, and their weights. The first varies fastest."""
    edges, sizes = len(pseudo), kernel_size.long()
    scaled = pseudo * (sizes - degree * is_open.long()).to(pseudo.dtype)
    whole = scaled.detach().floor()
    splines = torch.stack(_b_splines(scaled - whole, degree), -1)
    knots = (whole.long()[..., None] + torch.arange(degree + 1)) % sizes[:, None]
    basis, index = splines[:, -1], knots[:, -1]
    for axis in reversed(range(pseudo.shape[1] - 1)):
        basis = (basis[:, :, None] * splines[:, axis, None]).reshape(edges, -1)
        index = (index[:, :, None] * sizes[axis] + knots[:, axis, None]).reshape(edges, -1)
    return basis, index


def _spline_weighting(x: Tensor, weight: Tensor, basis: Tensor, index: Tensor) -> Tensor:
    return torch.einsum("ei,esio,es->eo", x, weight[index.long()], basis)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_scatter::scatter_max": partial(_scatter_extreme, "amax"),
    "torch_scatter::scatter_min": partial(_scatter_extreme, "amin"),
    "torch_scatter::scatter_mul": _scatter_mul,
    "torch_spline_conv::spline_basis": _spline_basis,
    "torch_spline_conv::spline_weighting": _spline_weighting,
}


def replacement_for(function: Any) -> Callable[..., Any] | None:
    """Return what to call in place of one of `torch.ops`, or None to call that."""
    return _FUNCTIONS.get(getattr(function, "_qualified_op_name", ""))

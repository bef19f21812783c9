"""ATen ops written with other ATen ops, where PyTorch has no decomposition, or one with another gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from poptorch._aten.registry import Unsupported
from poptorch._torch_internals import decomposition

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposition_for(op: Any) -> Callable[..., Any] | None:
    """Return a function that computes the op from others: ours, or else PyTorch's."""
    return DECOMPOSITIONS.get(op) or decomposition(op)


def _decomposes(op: Any) -> Callable[[F], F]:
    return lambda function: DECOMPOSITIONS.setdefault(op, function)  # type: ignore[return-value]


@_decomposes(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return torch.linalg.solve_ex(a, _identity(a).expand(a.shape), check_errors=check_errors)


@_decomposes(aten.linalg_solve_triangular.default)
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    triangle = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    b = b[(None,) * (a.dim() - b.dim())]  # With one axis fewer than `a`, it could pass for a batch of vectors.
    return torch.linalg.solve_ex(triangle + _identity(a) if unitriangular else triangle, b, left=left).result


@_decomposes(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    return _solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular), a


@_decomposes(aten.cholesky.default)
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky(a, upper=upper)


@_decomposes(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """As in PyTorch, the triangle that is not read has a gradient too."""
    lower = factor.mT if upper else factor
    lower = lower - lower.detach().triu(1)
    b = b[(None,) * (lower.dim() - b.dim())]
    return torch.linalg.solve_ex(lower.mT, torch.linalg.solve_ex(lower, b).result).result


@_decomposes(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(_identity(factor), factor, upper)


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype)


@_decomposes(aten.mvlgamma.default)
def _multivariate_log_gamma(x: Tensor, p: int) -> Tensor:
    return (x[..., None] - torch.arange(p) / 2).lgamma().sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@_decomposes(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), (x < 0) * math.pi)


@_decomposes(aten._pdist_forward.default)
def _distances_of_pairs(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return aten._cdist_forward(x[first, None], x[second, None], order, None)


@_decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate)


@_decomposes(aten.embedding_renorm.default)
def _renormalised_rows(table: Tensor, indices: Tensor, max_norm: float, order: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return table.index_put((indices.flatten(),), torch.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows))


def _antialiased(
    op: Any, x: Tensor, size: Sequence[int], align_corners: bool, scale_h: Any = None, scale_w: Any = None
) -> Tensor:
    """Resizing an axis is a product with a matrix, which PyTorch gives when it resizes the identity."""
    if not x.is_floating_point():
        raise Unsupported(f"on {x.dtype}")
    rows, columns = (
        op(torch.eye(length)[None, :, None], (1, count), align_corners, None, scale)[0, :, 0]
        for length, count, scale in zip(x.shape[-2:], size, (scale_h, scale_w))
    )
    return rows.T @ (x.float() @ columns)


for _op in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
    DECOMPOSITIONS[_op] = partial(_antialiased, _op)


@_decomposes(aten.multi_margin_loss.default)
def _multi_margin_loss(
    x: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """A class that lies exactly on the margin has no gradient."""
    x, target = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = (margin - x.gather(1, target) + x).relu() ** p
    excess = excess if weight is None else excess * weight[target]
    return _reduced(torch.where(torch.arange(x.shape[1]) == target, 0, excess).mean(1), reduction)


@_decomposes(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Each row of `target` lists classes up to its first -1."""
    x, target = torch.atleast_2d(x), torch.atleast_2d(target)
    is_listed = (target < 0).cumsum(1) == 0
    target = target * is_listed
    is_target = torch.zeros_like(target).scatter_add(1, target, is_listed.long()) > 0
    excess = (1 - x.gather(1, target)[:, :, None] + x[:, None]).relu()
    return _reduced(torch.where(is_listed[:, :, None] & ~is_target[:, None], excess, 0).sum(1).mean(1), reduction)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (torch.clone, torch.mean, torch.sum)[reduction](losses)

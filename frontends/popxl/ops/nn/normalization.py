"""Normalisation of `[batch, channels, ...]` tensors. Every parameter has one value for each channel."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ipusim.ops import normalization
from ipusim.value import Value
from popxl.building import apply, flattened_to
from popxl.context import get_current_context
from popxl.tensor import Tensor


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5) -> Tensor:
    """Normalise each of `num_groups` groups of channels, in each sample."""
    strided = get_current_context().graph.ir._pb_ir.getSessionOptions().groupNormStridedChannelGrouping
    rule = partial(normalization.group_norm, groups=int(num_groups), epsilon=float(eps), strided=strided)
    return apply(lambda x, *rest: rule(x, *_per_channel(x, rest))[0], t=t, weight=weight, bias=bias)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise each sample, over all the other axes."""
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> Tensor:
    """Normalise by the given statistics. They are not updated, so `momentum` has no effect."""
    rule = partial(normalization.batch_norm_inference, epsilon=float(epsilon))
    return apply(lambda x, *rest: rule(x, *_per_channel(x, rest)), t=t, scale=scale, bias=bias, mean=mean, var=var)


def _per_channel(x: Value, parameters: Iterable[Value]) -> list[Value]:
    return [flattened_to(parameter, x.shape[1:2]) for parameter in parameters]

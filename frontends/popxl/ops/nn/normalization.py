"""Normalisation of `[batch, channels, ...]` tensors. Every parameter has one value for each channel."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ipusim.op import Composite
from ipusim.ops import normalization
from ipusim.value import Value
from popxl.building import apply, flattened_to
from popxl.context import gir
from popxl.tensor import Tensor


class _LayerNorm(Composite):
    """A matrix's layer norm as upstream's one op, which gives its gradient graph two statistics of shape `[rows]`."""

    epsilon: float

    def expand(self, x: Value, scale: Value, bias: Value) -> tuple[Value, ...]:
        return normalization.group_norm(x, scale, bias, 1, self.epsilon)

    def grad(self, dys: tuple[Value | None, ...], *saved: Value) -> tuple[Value, ...]:
        x, scale, bias, y, *statistics = saved
        dstatistics = (d and d.reshape((x.shape[0], 1)) for d in dys[1:])
        columns = (statistic.reshape((x.shape[0], 1)) for statistic in statistics)
        return normalization.Normalize((1,), self.epsilon).grad((dys[0], *dstatistics), x, scale, bias, y, *columns)


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5) -> Tensor:
    """Normalise each of `num_groups` groups of channels, in each sample."""
    strided = gir()._options.groupNormStridedChannelGrouping

    def rule(x: Value, *parameters: Value) -> Value:
        scale, shift = _per_channel(x, parameters)
        if x.rank == 2 and num_groups == 1:
            return _LayerNorm(float(eps)).apply(x, scale, shift)[0]
        return normalization.group_norm(x, scale, shift, int(num_groups), float(eps), strided)[0]

    return apply(rule, t=t, weight=weight, bias=bias)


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

"""Cross entropy over classes that are sharded, across replicas or across the IPUs of one.

Besides each sample's loss, both ops give each shard's negative log-softmax, from which the gradient is made.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce

from ipusim.ops.across_ipus import AcrossIpus
from ipusim.ops.collective import AllReduce
from ipusim.ops.elementwise import Add, Exp, Log, Maximum, widened
from ipusim.ops.picking import PickClass, PlaceClass
from ipusim.ops.reduction import ReduceMax
from ipusim.ops.shape import reduce_sum
from ipusim.types import check, check_float, check_same_dtype
from ipusim.value import Value, zeros_like
from poprep.addons.ops.base import AddonsComposite
from poprep_collectives import Grouping, Operator

Combine = Callable[[Operator, Sequence[Value]], Value]


class CrossEntropySharded(AddonsComposite):
    """Labels count from this replica's first class, so those of other shards are out of range."""

    grouping: Grouping

    def expand(self, logits: Value, labels: Value) -> tuple[Value, ...]:
        return _cross_entropy([logits], [labels], lambda operator, parts: AllReduce(self.grouping, operator)(*parts))

    def grad(self, dys: tuple[Value | None, ...], logits: Value, labels: Value, loss: Value, surprise: Value) -> Value:
        return _logits_gradient(dys[0] or zeros_like(loss), surprise, labels)


class CrossEntropyAcrossIpus(AddonsComposite, AcrossIpus):
    """The inputs are each IPU's logits, then each IPU's copy of the labels. The loss is on the first IPU."""

    def expand(self, *inputs: Value) -> tuple[Value, ...]:
        count = len(self.ipus)
        check(count and len(inputs) == 2 * count, f"Expected logits and labels for each of the IPUs {list(self.ipus)}.")
        logits, ops = inputs[:count], {Operator.MAX: Maximum(), Operator.ADD: Add()}
        return _cross_entropy(logits, _own_labels(logits, inputs[count:]), lambda op, parts: reduce(ops[op], parts))

    def grad(self, dys: tuple[Value | None, ...], *values: Value) -> tuple[Value, ...]:
        count = len(self.ipus)
        labels, (loss, *surprises) = values[count : 2 * count], values[2 * count :]
        return CrossEntropyAcrossIpusGrad(self.ipus).apply(*surprises, *labels, dys[0] or zeros_like(loss))

    def output_ipu(self, index: int) -> int:
        return self.ipus[max(index - 1, 0)]


class CrossEntropyAcrossIpusGrad(AddonsComposite, AcrossIpus):
    """The inputs are each IPU's negative log-softmax, then its labels, then the gradient of the loss."""

    def expand(self, *inputs: Value) -> list[Value]:
        surprises, labels, dy = inputs[: len(self.ipus)], inputs[len(self.ipus) : -1], inputs[-1]
        return [_logits_gradient(dy, *shard) for shard in zip(surprises, _own_labels(surprises, labels))]


def _cross_entropy(shards: Sequence[Value], labels: Sequence[Value], combine: Combine) -> tuple[Value, ...]:
    """`combine` reduces one value for each of `shards` to that of all the classes."""
    check_same_dtype(*(x.type for x in shards))
    for x, own in zip(shards, labels):
        check_float(x.type)
        check(
            x.rank == 2 and own.shape == x.shape[:1] == shards[0].shape[:1],
            "Expected logits of shape [samples, classes] and labels of shape [samples]. Flatten the other axes first.",
        )
    column, dtype = (shards[0].shape[0], 1), shards[0].dtype
    peak = combine(Operator.MAX, [ReduceMax((1,))(x) for x in shards]).reshape(column)
    shifted = [widened(x) - widened(peak) for x in shards]
    log_total = Log()(combine(Operator.ADD, [reduce_sum(Exp()(x), (1,)) for x in shifted])).reshape(column)
    surprises = [log_total - x for x in shifted]
    loss = combine(Operator.ADD, list(map(PickClass(), surprises, labels)))
    return tuple(y.astype(dtype) for y in (loss, *surprises))


def _logits_gradient(dy: Value, surprise: Value, labels: Value) -> Value:
    samples, classes = surprise.shape
    weighted_softmax = Exp()(-widened(surprise)) * widened(dy).reshape((samples, 1))
    return (weighted_softmax - PlaceClass(classes)(widened(dy), labels)).astype(surprise.dtype)


def _own_labels(shards: Sequence[Value], labels: Sequence[Value]) -> list[Value]:
    """An unsigned label below a shard's first class wraps round, so it is out of range too."""
    firsts = itertools.accumulate((x.shape[-1] if x.rank else 0 for x in shards), initial=0)
    return [own - first for own, first in zip(labels, firsts)]

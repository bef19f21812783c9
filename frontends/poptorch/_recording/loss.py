"""Choosing the value that a training executor minimises.

A PyTorch program says so by calling `backward()` on one of the results of `forward`. Here nobody calls it, so the loss
is the one result that it could be called on. Where several could be meant, the model is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from ipusim.graph import Tensor
from ipusim.ops.shape import Identity, reduce_sum
from ipusim.types import is_float
from poptorch._recording.recorder import Recorder
from poptorch._torch_internals import unrecorded
from poptorch._trees import leaves
from poptorch.poptorch_core import Error

_REMEDY = "Pass the value to minimise through poptorch.identity_loss."


class NoLoss(Error):
    """`forward` computes nothing that could be minimised."""


def add_loss(recorder: Recorder, result: Any) -> Tensor:
    """Return the scalar to minimise, given what `forward` returned. Raise Error unless exactly one is meant."""
    chosen = _choose(recorder, result)
    with recorder.building("Loss", chosen.producer.site if chosen.producer else recorder.placer.last_site):
        loss = cast(Tensor, Identity()(reduce_sum(chosen) if chosen.rank else chosen))
    recorder.graph.rename(loss, "loss")
    return loss


def gradient_path(y: Tensor, without: Tensor | None = None) -> set[Tensor]:
    """Return `y` and every tensor that its gradient reaches, if it may not pass through `without`."""
    found, pending = {y}, [y]
    while pending:
        node = pending.pop().producer
        if node and node.op.differentiable:
            new = {x for x in node.inputs if is_float(x.dtype) and x is not without} - found
            found |= new
            pending += new
    return found


def _choose(recorder: Recorder, result: Any) -> Tensor:
    named = {
        path: cast(Tensor, recorder.value(y))
        for path, y in leaves(result)
        if isinstance(y, torch.Tensor) and y.is_floating_point() and not recorder.is_constant(y)
    }
    named = {path: y for path, y in named.items() if _learns(gradient_path(y))}
    all_marks = list(dict.fromkeys(cast(list[Tensor], recorder.losses)))
    paths = {mark: gradient_path(mark) for mark in all_marks}
    marks = [mark for mark in all_marks if _learns(paths[mark])]  # The others are metrics.
    finals = [x for x in marks if not any(x in paths[y] for y in marks if y is not x)]
    explicit = [x for x in finals if x in recorder.identity_losses]
    combined = [path for path in map(gradient_path, named.values()) if len(path.intersection(finals)) > 1]
    if len(explicit) == 1 and not any(explicit[0] in path for path in combined):
        return explicit[0]

    called_loss = {y for path, y in named.items() if path.endswith((".loss", "['loss']"))}
    if len(called_loss) == 1:
        return called_loss.pop()
    if returned := _returned_losses(list(named.values()), set(marks)):
        return _only(returned)
    if finals:
        _check_nothing_is_added(recorder, _only(finals))
        return finals[0]
    # A model with nothing to learn may still be run, as may one whose author has named a loss that has no gradient.
    if recorder.identity_losses or (all_marks and not _learns(_read_with_gradient(recorder))):
        return cast(Tensor, (recorder.identity_losses or all_marks)[-1])
    if all_marks:
        raise Error(
            f"The loss at {_lines(all_marks)} has no gradient: no trainable parameter reaches it, except through "
            "detach, no_grad or integers. Compute it from the model's own results."
        )
    raise NoLoss(f"Couldn't find a loss in graph! When training, `forward` must return one, as a scalar. {_REMEDY}")


def _returned_losses(results: Sequence[Tensor], marks: set[Tensor]) -> list[Tensor]:
    """Return the results that may be the loss, in the order in which they are returned."""
    distinct: dict[Tensor, Tensor] = {}
    for y in results:
        distinct.setdefault(_unwrapped(y), y)
    paths = {y: gradient_path(y) for y in distinct.values()}
    marked = [y for y in paths if not paths[y].isdisjoint(marks)]
    scalars = [y for y in paths if y.rank == 0 or (y.type.size == 1 and (y in marked or not marks))]
    candidates = scalars if set(scalars).intersection(marked) else [y for y in paths if y in scalars or y in marked]

    def yields_to(x: Tensor, y: Tensor) -> bool:
        """Tell whether the pair shows that `x` is not the loss."""
        inner, outer, comes_later = _unwrapped(x), _unwrapped(y), candidates.index(x) > candidates.index(y)
        if inner in paths[y]:  # It is one term of `y`, or a prediction that `y` is the loss of.
            return _learns(gradient_path(y, without=inner)) or (y in marked and x not in marked)
        if outer in paths[x]:  # It is a figure such as the perplexity, if it depends on nothing but `y`.
            return y in marked and comes_later and not _learns(gradient_path(x, without=outer))
        return y in marked and x not in marked and comes_later

    return [x for x in candidates if not any(yields_to(x, y) for y in candidates if y is not x)]


def _only(losses: Sequence[Tensor]) -> Tensor:
    if len(losses) > 1:
        raise Error(
            f"Multiple independent losses found in graph, at {_lines(losses)}. Add them up, or detach those that are "
            f"only metrics. {_REMEDY}"
        )
    return losses[0]


def _check_nothing_is_added(recorder: Recorder, loss: Tensor) -> None:
    """If the loss is not returned, or only detached, nothing shows whether later arithmetic belongs to it."""
    with unrecorded():
        values = [cast(Tensor, x.value) for x in recorder.memories() if x.value and x.tensor.requires_grad]
    for y in values:
        if y.type.size == 1 and _unwrapped(y) is not _unwrapped(loss) and loss in gradient_path(y):
            raise Error(
                f"The model computes a loss at {_lines([loss])} and another value from it at {_lines([y])}, but "
                f"returns neither with its gradient. {_REMEDY}"
            )


def _read_with_gradient(recorder: Recorder) -> Iterable[Tensor]:
    return (x for x in recorder.ir.variables() if any(node.op.differentiable for node in x.consumers))


def _learns(tensors: Iterable[Tensor]) -> bool:
    """Tell whether a trained weight is among them. Every other weight is read through a Detach."""
    return any(x.variable and is_float(x.dtype) for x in tensors)


def _unwrapped(y: Tensor) -> Tensor:
    """Return the value that `y` only gives another shape or type."""
    while y.producer and y.producer.op.name in ("Cast", "Identity", "Reshape"):
        y = y.producer.inputs[0]
    return y


def _lines(values: Sequence[Tensor]) -> str:
    return ", ".join(y.producer.site.source if y.producer else f"'{y.id}'" for y in values)

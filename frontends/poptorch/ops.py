"""Ops and annotations for use inside `forward`. Outside an executor they compute the same with PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ipusim.op import as_tuple
from ipusim.ops.ctc import CtcBeamSearch
from ipusim.ops.debugging import FLOAT_FORMATS, PrintTensor
from ipusim.ops.shape import Identity
from poptorch._annotations import Attribute as Attribute
from poptorch._annotations import MultiConv as MultiConv
from poptorch._annotations import NameScope as NameScope
from poptorch._blocks import BeginBlock as BeginBlock
from poptorch._blocks import Block as Block
from poptorch._blocks import BlockFunction as BlockFunction
from poptorch._blocks import removeBlocks as removeBlocks
from poptorch._cpu import CPU as CPU
from poptorch._cpu import computed
from poptorch._custom_op import custom_op as custom_op
from poptorch._options.store import count as whole_number
from poptorch._options.store import member, require
from poptorch._points import fps as fps
from poptorch._points import nearest as nearest
from poptorch._recording.control import record_branch, record_loop
from poptorch._recording.recorder import active
from poptorch._recording.slicing import positions
from poptorch._trees import rebuild, tensors_of
from poptorch.enums import MatMulSerializationMode, OverlapMode
from poptorch.poptorch_core import Error

_REDUCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "mean": torch.mean, "none": lambda x: x}
_REDUCTIONS |= dict(enumerate(_REDUCTIONS.values()))


def isRunningOnIpu() -> bool:
    """Tell whether an executor is recording the model, which it does once, without data."""
    return active.get() is not None


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Reduce `x` with "sum", "mean" or "none", and mark the result as the loss that a trainingModel minimises."""
    require(reduction in _REDUCTIONS, f"Unsupported reduction type {reduction!r}. Use 'sum', 'mean' or 'none'.")
    loss = _REDUCTIONS[reduction](x)
    if recorder := active.get():
        loss = _marked("IdentityLoss", loss)
        recorder.losses.append(recorder.value(loss))
        recorder.identity_losses.append(recorder.losses[-1])
    return loss


def nop(tensor: Tensor) -> Tensor:
    """Return the tensor through an op of its own, which has a name in `getTensorNames`."""
    return _marked("Nop", tensor)


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keep these tensors for the backward pass of a pipeline, rather than compute them again. It changes no value."""
    kept = rebuild(tensors, (_marked("Checkpoint", x, checkpoint=True) for x in tensors_of(tensors)))
    return kept[0] if len(kept) == 1 else kept


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Poplar's budget of temporary memory for the op that made the tensor. It has no effect."""
    require(isinstance(tensor, Tensor), f"set_available_memory takes a tensor, not {type(tensor).__name__}.")
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Mark inputs whose transfer a device would overlap with computation. It changes no value."""
    return _overlapped("input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Mark results whose transfer a device would overlap with computation. It changes no value."""
    return _overlapped("output", output_tensors, mode)


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    """Return the matrix product, which a device would compute in `factor` parts."""
    member(mode, MatMulSerializationMode)
    return torch.matmul(lhs, rhs)


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int | None = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """Return the tensor, and print it to standard error, with its gradient, each time that the device computes it."""
    require(float_format in FLOAT_FORMATS, f"float_format must be one of {FLOAT_FORMATS}, not {float_format!r}.")
    if (recorder := active.get()) is None:
        return tensor
    title = title or recorder.value(tensor).id  # type: ignore[attr-defined]
    layout: Any = summarise_threshold, edge_items, max_line_width or 0, digits, float_format, separator
    op = PrintTensor(title, *layout)
    op = replace(
        op, brackets=(open_bracket, close_bracket), gradient_title=f"{title}_gradient" if print_gradient else None
    )
    return recorder.emit("PrintTensor", op, tensor).to(tensor.dtype)


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Run `body` `count` times, each time on its previous results, and return the last. It is recorded only once."""
    if not isinstance(inputs, list):
        raise ValueError(
            "poptorch.for_loop expects input tensors (inputs) to be a list of tensors. (Object is not list)"
        )
    for index, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            raise ValueError(
                "poptorch.for_loop expects input tensors (inputs) to be a list of tensors. (Object contained in list "
                f"at index {index} is not torch.tensor)"
            )
    count = whole_number(count, "The count of a for_loop", 0)
    if recorder := active.get():
        if recorder.training:
            raise recorder.error("poptorch.for_loop() is only supported in inference. Use a Python loop in training.")
        return record_loop(recorder, count, body, inputs)
    values = [x.clone() for x in inputs]
    for _ in range(count):
        values = list(as_tuple(body(*values)))
    return values


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """Return `then_body(*then_inps)` if the condition holds, or else `else_body(*else_inps)`, as a list."""
    if recorder := active.get():
        if recorder.training:
            raise recorder.error("poptorch.cond() is only supported in inference. Use torch.where in training.")
        return record_branch(recorder, torch.as_tensor(condition), [(then_body, then_inps), (else_body, else_inps)])
    return list(as_tuple(then_body(*then_inps) if condition else else_body(*else_inps)))


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Return `tensor[start : start + size : step]` along `dim`, where `start` is a tensor with one element."""
    if isRunningOnIpu():
        _check_size(size)
        if step == 1 and tensor.shape[dim] % size:
            raise Error(
                f"The size of the slice ({size}) must be a factor of the slicing dimension ({tensor.shape[dim]})."
            )
        return tensor.index_select(dim, positions(start, size, step, tensor.shape[dim]))
    first = int(start)
    return tensor[(slice(None),) * (dim % tensor.dim()) + (slice(first, first + size, step),)]


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """Write `src` into `input[start : start + size]` along `dim`, and return `input`."""
    _check_size(size)
    if input.dim() != src.dim() or input.dtype != src.dtype or src.shape[dim] != size:
        raise Error(
            f"dynamic_update needs a src with the input's type and number of axes, and {size} entries along axis "
            f"{dim}, but the input is {input.dtype}{list(input.shape)} and src is {src.dtype}{list(src.shape)}."
        )
    return input.index_copy_(dim, positions(start, size, 1, input.shape[dim], may_end_at_0=True), src)


def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """Given log probabilities [time, batch, classes], return the best paths' log probabilities, lengths and labels."""
    return computed("CtcBeamSearch", CtcBeamSearch(blank, beam_width, top_paths), probs, lengths)


def _marked(op_type: str, tensor: Tensor, **notes: Any) -> Tensor:
    recorder = active.get()
    return recorder.emit(op_type, Identity(), tensor, **notes).to(tensor.dtype) if recorder else tensor


def _overlapped(kind: str, tree: Any, mode: OverlapMode) -> Any:
    if (recorder := active.get()) is None or member(mode, OverlapMode) is OverlapMode.NoOverlap:
        return tree
    marked = [recorder.emit("Overlap", Identity(), x) for x in tensors_of(tree)]
    recorder.overlapped[kind] += map(recorder.value, marked)
    return rebuild(tree, iter(marked))


def _check_size(size: int) -> None:
    if size == 0:
        raise Error("The start and end of a slice must be different.")
    if size < 0:
        raise Error("Taking a slice of a tensor with the end less than the start is not supported.")

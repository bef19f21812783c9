"""Calling an op's kernel. The rules that keep a row's bits independent of its neighbours are applied here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ipusim.engine.rows import Rows, is_exclusive, owner_of
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.errors import popart_exception, popart_internal_exception, poplar_exception
from ipusim.formats import carrier, round_to
from ipusim.program import Instruction, Slot
from ipusim.state import Numerics

_OVERWRITTEN_ELEMENTS = 1 << 13


def kernel(instruction: Instruction, numerics: Numerics) -> Performer:
    op, outputs = instruction.op, instruction.outputs
    finishers = [finisher(instruction, slot, numerics) for slot in outputs]
    target, places = op.overwrites, range(len(instruction.inputs))
    if target is not None and _storage(instruction.inputs[target]) != _storage(outputs[0]):
        target = None
    # Finding out whether an input may be overwritten takes longer than allocating a few kilobytes.
    fewest_rows = _OVERWRITTEN_ELEMENTS // max(1, outputs[0].type.size) if outputs else 0

    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        sharing = team.same
        for index in places:  # By index: a loop variable would count as a holder of the argument.
            if arguments[index].sharing is not sharing:
                sharing = sharing.join(arguments[index].sharing)
        in_place = (
            target is not None
            and sharing.count >= fewest_rows
            and arguments[target].sharing is sharing
            and is_exclusive(arguments, target)
        )
        if in_place:
            runtime.store.overwritten.add(id(owner_of(arguments[target or 0].data)))
        try:
            results = (op.run_in_place if in_place else op.run)(*[x.aligned(sharing) for x in arguments])
        except (popart_exception, poplar_exception) as error:
            raise type(error)(f"{error} [{instruction}]") from None
        except MemoryError as error:
            raise popart_exception(f"The host ran out of memory in {instruction}: {error}") from None
        if isinstance(results, np.ndarray):
            data = finishers[0](results)
            return [Rows(data, sharing if len(data) > 1 else team.same)]
        finished = (finish(result) for finish, result in zip(finishers, results, strict=True))
        return [Rows(data, sharing if len(data) > 1 else team.same) for data in finished]

    return perform


def finisher(instruction: Instruction, slot: Slot, numerics: Numerics) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that turns a raw result into the rows of `slot`.

    C order is forced because strides change how NumPy orders a sum, and which loop a ufunc takes.
    """
    shape, dtype = slot.shape, carrier(slot.dtype)
    needs_rounding = dtype != slot.dtype and not instruction.op.exact
    rounded = partial(round_to, dtype=slot.dtype, overflow=numerics.overflow)

    def finish(result: np.ndarray) -> np.ndarray:
        if result.shape[1:] != shape:
            raise popart_internal_exception(f"{instruction} made rows of {result.shape[1:]} instead of {shape}.")
        result = np.ascontiguousarray(result, dtype)
        return rounded(result) if needs_rounding else result

    return finish


def _storage(slot: Slot) -> tuple[tuple[int, ...], np.dtype]:
    return slot.shape, carrier(slot.dtype)

"""Calling an op's kernel. The rules that keep a row's bits independent of its neighbours are applied here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ipusim.arrays import owner_of
from ipusim.engine.rows import Rows, Sharing, is_exclusive, selector
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.errors import (
    RowFault,
    popart_exception,
    popart_internal_exception,
    poplar_application_runtime_error,
    poplar_exception,
)
from ipusim.formats import round_to
from ipusim.op import Op, as_tuple
from ipusim.program import Instruction, Slot
from ipusim.state import Numerics
from ipusim.types import carrier

_OVERWRITTEN_ELEMENTS = 1 << 13
_HEAVY_ELEMENTS = 1 << 15


def kernel(instruction: Instruction, numerics: Numerics) -> Performer:
    op, outputs = instruction.op, instruction.outputs
    finishers = [finisher(instruction, slot, numerics) for slot in outputs]
    target, places = op.overwrites, range(len(instruction.inputs))
    if target is not None and _storage(instruction.inputs[target]) != _storage(outputs[0]):
        target = None
    # Finding out whether an input may be overwritten takes longer than allocating a few kilobytes.
    fewest_rows = _OVERWRITTEN_ELEMENTS // max(1, outputs[0].type.size) if outputs else 0
    sizes = [x.type.size for x in instruction.inputs]
    is_heavy = max(sizes, default=0) >= max(_HEAVY_ELEMENTS, 2 * sum(y.type.size for y in outputs))
    heavy = sizes.index(max(sizes)) if is_heavy else None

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
        results: np.ndarray | Sequence[np.ndarray]
        try:
            if heavy is not None and 1 < arguments[heavy].sharing.count < sharing.count and not in_place:
                results = _for_each_row_of(arguments[heavy], op, arguments, sharing)
            else:
                results = (op.run_in_place if in_place else op.run)(*[x.aligned(sharing) for x in arguments])
        except RowFault as fault:
            replica = team.replicas[sharing.first[fault.row]]
            raise poplar_application_runtime_error(f"{fault} [{instruction} on replica {replica}]") from None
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


def _for_each_row_of(heavy: Rows, op: Op, arguments: list[Rows], sharing: Sharing) -> Sequence[np.ndarray]:
    """Run the op once for each row of a large argument, such as a grouped weight, to avoid a copy per replica."""
    data = [(x.data, x.sharing.row_of[sharing.first]) for x in arguments]
    owners = heavy.sharing.row_of[sharing.first]
    results: list[np.ndarray] = []
    for rows in (np.flatnonzero(owners == row) for row in range(heavy.sharing.count)):
        picks = [(array, own[rows]) for array, own in data]
        parts = as_tuple(op.run(*(array[selector(own if (own != own[0]).any() else own[:1])] for array, own in picks)))
        results = results or [np.empty((sharing.count, *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts):
            result[rows] = part
    return results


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

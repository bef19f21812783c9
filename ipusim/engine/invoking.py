"""Calling an op's kernel. The rules that keep a row's bits independent of its neighbours are applied here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.arrays import owner_of
from ipusim.engine.rows import Rows, Sharing, is_exclusive, selector
from ipusim.engine.team import Runtime, Team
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


class Kernel:
    """Performs one instruction. As closures, a program's thousands would give the collector far more to scan."""

    __slots__ = ("_heavy", "_instruction", "_numerics", "_target")

    def __init__(self, instruction: Instruction, numerics: Numerics) -> None:
        self._instruction, self._numerics = instruction, numerics
        target, inputs, outputs = instruction.op.overwrites, instruction.inputs, instruction.outputs
        self._target = target if target is not None and _storage(inputs[target]) == _storage(outputs[0]) else None
        sizes = [x.type.size for x in inputs]
        is_heavy = max(sizes, default=0) >= max(_HEAVY_ELEMENTS, 2 * sum([y.type.size for y in outputs]))
        self._heavy = sizes.index(max(sizes)) if is_heavy else None

    def __call__(self, arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        instruction, target, heavy, sharing = self._instruction, self._target, self._heavy, team.same
        op, outputs = instruction.op, instruction.outputs
        for index in range(len(arguments)):  # By index: a loop variable would count as a holder of the argument.
            if arguments[index].sharing is not sharing:
                sharing = sharing.join(arguments[index].sharing)
        # Finding out whether an input may be overwritten takes longer than allocating a few kilobytes.
        in_place = (
            target is not None
            and sharing.count * outputs[0].type.size >= _OVERWRITTEN_ELEMENTS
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
            data = finished(results, instruction, outputs[0], self._numerics)
            return [Rows(data, sharing if len(data) > 1 else team.same)]
        rows = (finished(x, instruction, slot, self._numerics) for slot, x in zip(outputs, results, strict=True))
        return [Rows(data, sharing if len(data) > 1 else team.same) for data in rows]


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


def finished(result: np.ndarray, instruction: Instruction, slot: Slot, numerics: Numerics) -> np.ndarray:
    """Turn a raw result into the rows of `slot`.

    C order is forced because strides change how NumPy orders a sum, and which loop a ufunc takes.
    """
    shape, dtype = slot.type.shape, slot.type.dtype
    if result.shape[1:] != shape:
        raise popart_internal_exception(f"{instruction} made rows of {result.shape[1:]} instead of {shape}.")
    result = np.ascontiguousarray(result, carrier(dtype))
    return result if instruction.op.exact else round_to(result, dtype, numerics.overflow)


def _storage(slot: Slot) -> tuple[tuple[int, ...], np.dtype]:
    return slot.shape, carrier(slot.dtype)

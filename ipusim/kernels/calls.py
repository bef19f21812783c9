"""Calling kernels. Python enters them through one small loop, which runs a table of calls without the GIL."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ipusim.kernels import current_recording
from ipusim.kernels.jit import CACHE_LINE, FLOATS, OBJECT, SIZE, SIZES, WORD, Function, compiled_once
from ipusim.pool import free_threads, run_jointly

KERNEL = (SIZES, FLOATS.as_pointer())
"""The parameters of every kernel: the fields of a call, and the address of each operand.

Address -1 is that of the thread's own `SCRATCH_FLOATS`, which would be too many for a small stack.
"""
SCRATCH_FLOATS = 168 << 10

Place = tuple[int, int]
"""An index into the arrays that a table is run on, and an offset in floats."""


class KernelCall:
    """A kernel, and its fields for one set of shapes."""

    def __init__(self, kernel: Any, *fields: int | np.ndarray) -> None:
        """An array among the fields becomes the address of a table of int64."""
        self._kernel, self.address = kernel, address_of(kernel)
        self._tables = [np.ascontiguousarray(x, np.int64) if isinstance(x, np.ndarray) else x for x in fields]
        self.fields = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in self._tables], np.int64)
        self.fields_address = self.fields.ctypes.data


class Table:
    """Operations to run in order. Each is some calls that may run at once, and the places of their operands."""

    def __init__(self, operations: Sequence[tuple[Sequence[KernelCall], Sequence[Place]]]) -> None:
        self._operations = operations  # They own the memory that the entries point to.
        self._threads = max([len(calls) for calls, _ in operations], default=1)
        self._places = np.array([place for _, places in operations for place in places], np.int64)
        entries: list[tuple[int, ...]] = []
        address = self._places.ctypes.data
        for calls, places in operations:
            entries += [_Entry(x.address, x.fields_address, address, len(places), len(entries)) for x in calls]
            address += len(places) * self._places.strides[0]
        self._entries = np.array(entries, np.int64)
        most_operands = max([len(places) for _, places in operations], default=0)
        self._run = partial(_table_runner(), self._entries, len(entries), most_operands)

    def run(self, arrays: tuple[np.ndarray, ...]) -> None:
        progress = np.zeros(2, np.int64)
        if self._threads == 1:
            self._run(arrays, progress, _scratch.floats)
        else:
            run_jointly(lambda: self._run(arrays, progress, _scratch.floats), self._threads)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.floats = aligned_floats(SCRATCH_FLOATS)


def aligned_floats(count: int) -> np.ndarray:
    """Return new memory that starts a cache line."""
    memory = np.empty(count + CACHE_LINE, np.float32)
    return memory[-memory.ctypes.data // memory.itemsize % CACHE_LINE :][:count]


_scratch = _Scratch()


class _Entry(NamedTuple):
    kernel: Any
    fields: Any
    places: Any
    place_count: Any
    earlier: Any
    """The number of calls in the operations before this one."""


class Recorded(NamedTuple):
    calls: Sequence[KernelCall]
    outputs: tuple[np.ndarray, ...]
    inputs: tuple[np.ndarray, ...]


class _Recording(NamedTuple):
    operations: list[Recorded]
    threads: int


class Shares:
    """The calls that make up one operation, one for each thread. Its operands are its outputs, then its inputs."""

    def __init__(self, calls: Sequence[KernelCall], outputs: int, inputs: int) -> None:
        self._calls, self._outputs = calls, outputs
        self._table = Table([(calls, [(index, 0) for index in range(outputs + inputs)])])

    def run(self, *operands: np.ndarray) -> None:
        if current := current_recording.get():
            current.operations.append(Recorded(self._calls, operands[: self._outputs], operands[self._outputs :]))
        else:
            self._table.run(operands)


def threads_for(work: int, worth_waking: int) -> int:
    """How many shares to cut an operation into. In a replay the threads are awake, so less work is worth cutting."""
    if current := current_recording.get():
        return current.threads if work >= worth_waking // 8 else 1
    return free_threads() if work >= worth_waking else 1


@contextmanager
def recording(threads: int) -> Iterator[list[Recorded]]:
    """List the operations that this thread asks for inside the block, and run none of them."""
    token = current_recording.set(current := _Recording([], threads))
    try:
        yield current.operations
    finally:
        current_recording.reset(token)


@compiled_once
def _table_runner() -> Any:
    """Each thread that enters it claims the next call until none is left, and returns when all have been made.

    It finds the arrays' data itself, since asking Python for an address takes longer than a small kernel.
    """
    code = Function(OBJECT, SIZE, SIZE, OBJECT, OBJECT, OBJECT)
    table, count, most_operands, arrays, progress, scratch = code.arguments
    entries, claimed = (code.bitcast(_data_of(code, x), SIZES) for x in (table, progress))
    finished, addresses = code.gep(claimed, [SIZE(1)]), code.alloca(FLOATS, code.add(most_operands, SIZE(1)))
    code.store(_data_of(code, scratch), addresses)
    addresses = code.gep(addresses, [SIZE(1)])
    arrays = code.bitcast(code.gep(arrays, [SIZE(_offset_of(id(_scratch), (_scratch,)))]), OBJECT.as_pointer())
    with code.while_below(lambda: code.atomic_rmw("add", claimed, SIZE(1), "seq_cst"), count) as index:
        row = code.gep(entries, [code.mul(index, SIZE(len(_Entry._fields)))])
        entry = _Entry(*(code.item(row, SIZE(i)) for i in range(len(_Entry._fields))))
        with code.loop(SIZE(0), entry.place_count) as (operand, _):
            array, offset = (code.entry(entry.places, operand, i, 2) for i in range(2))
            code.store(code.gep(_data_of(code, code.item(arrays, array)), [offset]), code.gep(addresses, [operand]))
        _await(code, finished, entry.earlier)
        kernel = code.inttoptr(entry.kernel, ir.FunctionType(ir.VoidType(), KERNEL).as_pointer())
        code.call(kernel, [code.inttoptr(entry.fields, SIZES), addresses])
        code.atomic_rmw("add", finished, SIZE(1), "seq_cst")
    _await(code, finished, count)
    return code.compile()


def _await(code: Function, counter: Any, target: Any) -> None:
    """Waits are shorter than waking a thread. Yielding keeps them harmless when there are more threads than cores."""
    sched_yield = SIZE(address_of(ctypes.CDLL(None).sched_yield))
    with code.while_below(lambda: code.load_atomic(counter, "acquire", 8), target):
        code.call(code.inttoptr(sched_yield, ir.FunctionType(WORD, []).as_pointer()), [])


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _data_of(code: Function, array: Any) -> Any:
    """NumPy's `PyArray_DATA`."""
    sample = np.empty(1)[:0]  # Its size then counts only the object itself.
    return code.load(code.bitcast(code.gep(array, [SIZE(_offset_of(sample.ctypes.data, sample))]), FLOATS.as_pointer()))


def _offset_of(pointer: int, holder: object) -> int:
    """Find where an object keeps a pointer. Layouts differ between builds of Python, so none is assumed."""
    word = ctypes.sizeof(ctypes.c_void_p)
    words = list((ctypes.c_size_t * (holder.__sizeof__() // word)).from_address(id(holder)))
    return words.index(pointer) * word

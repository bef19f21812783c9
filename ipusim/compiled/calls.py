"""Calling kernels. Python enters them through one small loop, which runs a table of calls without the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ipusim.compiled.jit import FLOATS, OBJECT, SIZE, SIZES, Function, compiled_once
from ipusim.pool import map_shares

KERNEL = (SIZES, FLOATS.as_pointer())
"""The parameters of every kernel: the fields of a call, and the address of each operand."""

Place = tuple[int, int]
"""An index into the arrays that a table is run on, and an offset in floats."""


class Call:
    """A kernel, and its fields for one set of shapes."""

    def __init__(self, kernel: Any, *fields: int | np.ndarray) -> None:
        """An array among the fields becomes the address of a table of int64."""
        self.kernel = kernel
        self._tables = [np.ascontiguousarray(x, np.int64) if isinstance(x, np.ndarray) else x for x in fields]
        self.fields = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in self._tables], np.int64)


class Table:
    """Calls to make in order, each with the places of its operands."""

    def __init__(self, calls: Sequence[tuple[Call, Sequence[Place]]]) -> None:
        self._calls = calls  # They own the memory that the entries point to.
        entries = [len(calls), max([len(places) for _, places in calls], default=0)]
        for call, places in calls:
            entries += [ctypes.cast(call.kernel, ctypes.c_void_p).value or 0, call.fields.ctypes.data, len(places)]
            entries += [number for place in places for number in place]
        self._entries = np.array(entries, np.int64)
        self._run = _table_runner()

    def run(self, arrays: tuple[np.ndarray, ...]) -> None:
        self._run(self._entries, arrays)


class Recorded(NamedTuple):
    call: Call
    outputs: tuple[np.ndarray, ...]
    inputs: tuple[np.ndarray, ...]


_recorded: ContextVar[list[Recorded] | None] = ContextVar("recorded", default=None)


class Shares:
    """The calls that make up one operation, one for each thread. Its operands are its outputs, then its inputs."""

    def __init__(self, calls: Sequence[Call], outputs: int, inputs: int) -> None:
        self._calls, self._outputs = calls, outputs
        self._tables = [Table([(call, [(index, 0) for index in range(outputs + inputs)])]) for call in calls]

    def run(self, *operands: np.ndarray) -> None:
        if (recorded := _recorded.get()) is not None:
            recorded += [Recorded(call, operands[: self._outputs], operands[self._outputs :]) for call in self._calls]
        elif len(self._tables) == 1:
            self._tables[0].run(operands)
        else:
            map_shares(partial(_run_tables, operands), self._tables)


def _run_tables(operands: tuple[np.ndarray, ...], tables: Sequence[Table]) -> None:
    for table in tables:
        table.run(operands)


@contextmanager
def recording() -> Iterator[list[Recorded]]:
    """List the calls that this thread asks for inside the block, and make none of them."""
    recorded: list[Recorded] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


@compiled_once
def _table_runner() -> Any:
    """It finds the arrays' data itself, since asking Python for an address takes longer than a small kernel."""
    code = Function(OBJECT, OBJECT)
    entries = code.bitcast(_data_of(code, code.arguments[0]), SIZES)
    arrays = code.bitcast(code.gep(code.arguments[1], [SIZE(tuple.__basicsize__)]), OBJECT.as_pointer())
    addresses = code.alloca(FLOATS, code.item(entries, SIZE(1)))
    with code.loop(SIZE(0), code.item(entries, SIZE(0)), carried=[code.gep(entries, [SIZE(2)])]) as (_, entry):
        kernel, fields, count = (code.item(entry[0], SIZE(i)) for i in range(3))
        with code.loop(SIZE(0), count, carried=[code.gep(entry[0], [SIZE(3)])]) as (operand, place):
            data = _data_of(code, code.item(arrays, code.item(place[0], SIZE(0))))
            code.store(code.gep(data, [code.item(place[0], SIZE(1))]), code.gep(addresses, [operand]))
            place[0] = code.gep(place[0], [SIZE(2)])
        function = code.inttoptr(kernel, ir.FunctionType(ir.VoidType(), KERNEL).as_pointer())
        code.call(function, [code.inttoptr(fields, SIZES), addresses])
        entry[0] = place[0]
    return code.compile()


def _data_of(code: Function, array: Any) -> Any:
    """NumPy's `PyArray_DATA`: its ABI puts the pointer right after the header of a Python object."""
    return code.load(code.bitcast(code.gep(array, [SIZE(object.__basicsize__)]), FLOATS.as_pointer()))

"""Adding vectors to chosen lines of a table, one after the other."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipusim.kernels.calls import KERNEL, KernelCall, Shares
from ipusim.kernels.jit import SIZE, compiled_once
from ipusim.kernels.lanes import LineFunction, Operand


def add_to_lines(table: np.ndarray, lines: np.ndarray, vectors: np.ndarray) -> None:
    """Do `np.add.at(table, lines, vectors)`, for C-ordered float32 matrices and lines that are in range."""
    call = KernelCall(_kernel(), lines, len(lines), table.shape[1])
    Shares([call], outputs=1, inputs=1).run(table, np.ascontiguousarray(vectors))


@compiled_once
def _kernel() -> Any:
    code = LineFunction(*KERNEL)
    lines, count, code.length = (code.item(code.arguments[0], SIZE(i)) for i in range(3))
    table, vectors = (code.item(code.arguments[1], SIZE(i)) for i in range(2))
    with code.loop(SIZE(0), count) as (index, _):
        places = ((table, code.entry(lines, index)), (vectors, index))
        total, vector = (Operand(code, code.gep(x, [code.mul(line, code.length)]), True) for x, line in places)
        total.store(total + vector)
    return code.compile()

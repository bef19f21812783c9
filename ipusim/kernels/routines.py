"""A function that only calls kernels, recorded once and then replayed with no Python between them.

Kernels evict the interpreter from the caches, so the Python around one costs tens of microseconds, under the GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ipusim.kernels.calls import Place, Recorded, Table, aligned_floats, recording
from ipusim.kernels.jit import CACHE_LINE
from ipusim.types import Shape


class Routine:
    def __init__(
        self, function: Callable[..., Sequence[np.ndarray]], shapes: Sequence[Shape], threads: int = 1
    ) -> None:
        """`function` takes float32 arrays of these shapes. It may allocate, take views, and fill in constants.

        Each of its results is the whole of an argument, or of an array that it allocated. Up to `threads`
        threads can work on one replay.
        """
        # These arrays are never read or written, so they take no memory.
        arguments = [np.empty(shape, np.float32) for shape in shapes]
        with recording(threads) as calls:
            results = function(*arguments)
        written = {id(_owner(x)) for call in calls for x in call.outputs}
        read = {id(_owner(x)): _owner(x) for call in calls for x in call.inputs}
        given = {id(x): x for x in arguments}
        constants = {key: x for key, x in read.items() if key not in written and key not in given}
        self.has_declared_constants = not any(x.flags.writeable for x in constants.values())
        """An array that no kernel wrote is replayed as a constant. Unless `kernels.constant` made it,
        it may be NumPy's copy of data that did not exist yet."""
        made = {id(_owner(x)): _owner(x) for x in results if id(_owner(x)) not in given}
        assert written.isdisjoint(given) and written.issuperset(made), "Only kernels write, and not to an argument."

        index = {key: number for number, key in enumerate([*given, *made, *constants])}
        starts, self._scratch = _share_memory(calls, written - made.keys())

        def place(x: np.ndarray) -> Place:
            key = id(owner := _owner(x))
            is_whole = x.size == owner.size and x.flags.c_contiguous  # Asking for addresses is slow.
            offset = 0 if is_whole else (x.ctypes.data - owner.ctypes.data) // x.itemsize
            return (index[key], offset) if key in index else (len(index), starts[key] + offset)

        self._table = Table([(shares, [place(x) for x in (*outputs, *inputs)]) for shares, outputs, inputs in calls])
        self._constants = list(constants.values())
        self._sizes = [x.size for x in made.values()]
        self._results = [(index[id(_owner(x))], x.shape) for x in results]

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        arguments = [np.ascontiguousarray(x, np.float32) for x in arguments]  # Kernels trust the recorded strides.
        results = [np.empty(size, np.float32) for size in self._sizes]
        arrays = (*arguments, *results, *self._constants, aligned_floats(self._scratch))
        self._table.run(arrays)
        return [arrays[index].reshape(shape) for index, shape in self._results]


def _owner(x: np.ndarray) -> np.ndarray:
    """The array whose memory `x` views."""
    while x.base is not None:
        x = x.base
    return x


def _share_memory(calls: list[Recorded], temporaries: set[int]) -> tuple[dict[int, int], int]:
    """Give each temporary the first place in one scratch array that is free for its lifetime. Return its length too."""
    touched = [{id(x): x.size for x in map(_owner, (*outputs, *inputs))} for _, outputs, inputs in calls]
    last_use = {key: time for time, arrays in enumerate(touched) for key in arrays}
    spans: dict[int, tuple[int, int]] = {}
    for time, arrays in enumerate(touched):
        for key, size in arrays.items():
            if key in temporaries and key not in spans:
                start = 0
                for taken, end in sorted(span for other, span in spans.items() if last_use[other] >= time):
                    start = end if taken < start + size else start
                spans[key] = start, start + size + -size % CACHE_LINE
    return {key: start for key, (start, _) in spans.items()}, max([end for _, end in spans.values()], default=0)

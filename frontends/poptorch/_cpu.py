"""Crossing between host and device inside `forward`: Python code in a program, and poprep's ops outside one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ipusim.eager import evaluate
from ipusim.op import Op
from poptorch._recording.host_call import HostCall
from poptorch._recording.recorder import active
from poptorch._tensors import to_array, to_tensor, type_of
from poptorch._torch_internals import unrecorded
from poptorch._trees import rebuild, tensors_of
from poptorch.poptorch_core import Error, _as_errors


class CPU:
    """Calls a function or a module on the host, from the middle of a program. No gradient flows through it.

    When the model is compiled, it is called once with zeros to find the shapes of its results.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._id = layer_to_call, ID

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        """Return what the function gives for these arguments."""
        if (recorder := active.get()) is None:
            return self._function(*input, **kwargs)
        tensors = tensors_of((input, kwargs))
        with _on_host(), recorder.draws.excused():
            dtypes = [x.dtype for x in tensors]
            args, named = rebuild((input, kwargs), (torch.zeros(x.shape, dtype=x.dtype) for x in tensors))
            example = self._function(*args, **named)
            types = tuple(map(type_of, tensors_of(example)))

        def call(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            now, now_named = rebuild((args, named), (torch.tensor(x, dtype=dtype) for x, dtype in zip(arrays, dtypes)))
            with torch.no_grad():
                results = tensors_of(self._function(*now, **now_named))
            if (made := tuple(map(type_of, results))) != types:
                raise Error(f"The CPU op '{self._id}' returned {made}, but {types} when the model was compiled.")
            return [to_array(y, f"a result of the CPU op '{self._id}'") for y in results]

        return rebuild(example, iter(recorder.emit("CPU", HostCall(self._id, types, call).apply, *tensors)))


def computed(op_type: str, op: Op, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Record one of poprep's ops or, outside an executor, run it at once."""
    if recorder := active.get():
        return recorder.emit(op_type, op.apply, *tensors)
    with _as_errors():
        return [to_tensor(y) for y in evaluate(op, [to_array(x, f"an input of {op_type}") for x in tensors])]


@contextmanager
def _on_host() -> Iterator[None]:
    token = active.set(None)
    try:
        with unrecorded(), torch.no_grad():
            yield
    finally:
        active.reset(token)

"""What a call returns: choosing the anchors, and joining their micro-batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

import popart
from poptorch._recording.interface import Interface, Kept
from poptorch._tensors import narrow_dtype, to_tensor, within_int32
from poptorch._trees import rebuild
from poptorch.enums import OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error


def data_flow(interface: Interface, options: Options) -> popart.DataFlow:
    """Anchor the results, what `forward` stores or writes to its inputs, and what `anchorTensor` names."""
    usual = options.output_mode, options.output_return_period
    wanted = [(name, usual) for name in interface.outputs if isinstance(name, str)]
    wanted += [(name, (OutputMode.All, 1)) for name in interface.written_inputs.values()]
    kept = [x for _, tensors in interface.writes for x in tensors if isinstance(x, Kept)]
    wanted += [(x.name, usual if x.depends_on_inputs else (OutputMode.Final, 1)) for x in kept]
    wanted += [
        (x, usual if mode == OutputMode.Default else (mode, n)) for x, mode, n in options.anchored_tensors.values()
    ]
    modes: dict[str, tuple[int, int]] = {}
    for name, mode in wanted:
        if modes.setdefault(name, mode) != mode:
            raise Error(f"The tensor '{name}' is wanted in two output modes. Give anchorTensor the same one.")
    return popart.DataFlow(options.device_iterations, {name: _return_type(*mode) for name, mode in modes.items()})


def joined(array: np.ndarray) -> torch.Tensor:
    """Join [micro-batches, replicas, *shape] along the shape's first axis. Several scalars become a vector."""
    count, shape = array.shape[0] * array.shape[1], array.shape[2:]
    return to_tensor(array.reshape((count * shape[0], *shape[1:]) if shape else (count,) * (count > 1)))


def results(interface: Interface, arrays: Mapping[str, np.ndarray]) -> Any:
    """Do the writes of `forward` to Python state, and return what it did, with the anchors' values for its tensors."""
    for write, items in interface.writes:
        write.apply(rebuild(write.value, (_kept(x, arrays[x.name]) if isinstance(x, Kept) else x for x in items)))
    tensors = (
        joined(arrays[y]) if isinstance(y, str) else within_int32(y).to(narrow_dtype(y.dtype), copy=True)
        for y in interface.outputs
    )
    return rebuild(interface.result, map(_without_backward, tensors))


def _kept(kept: Kept, array: np.ndarray) -> torch.Tensor:
    return joined(array if kept.depends_on_inputs else array[:1, :1]).to(kept.dtype)


def _without_backward(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor stays a plain one. Its `__getstate__` keeps the two attributes out of pickles."""
    vars(tensor).update(backward=_refuse_backward, __getstate__=dict)
    return tensor


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "backward() cannot be called explicitly on outputs of a PopTorch model. If you're using a trainingModel, the "
        "backwards pass is performed automatically when invoking the model. If you're using an inferenceModel, you "
        "should use a trainingModel instead."
    )


def _return_type(mode: int, period: int) -> popart.AnchorReturnType:
    return popart.AnchorReturnType(OutputMode(mode).name, period if mode == OutputMode.EveryN else None)

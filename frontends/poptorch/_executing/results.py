"""What a call returns: choosing the anchors, and joining their micro-batches."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch

import popart
from poptorch._recording.model import Recording
from poptorch._tensors import narrow_dtype, to_tensor, within_int32
from poptorch._trees import rebuild
from poptorch.enums import OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error


class Result(torch.Tensor):
    """A tensor that explains why it has no `backward`. What is computed or copied from it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "backward() cannot be called explicitly on outputs of a PopTorch model. If you're using a trainingModel, "
            "the backwards pass is performed automatically when invoking the model. If you're using an "
            "inferenceModel, you should use a trainingModel instead."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __repr__(self, **kwargs: Any) -> str:
        return repr(self.detach())


def data_flow(recording: Recording, options: Options) -> popart.DataFlow:
    """Anchor the results, the inputs that `forward` writes to, and what `anchorTensor` names."""
    usual = options.output_mode, options.output_return_period
    wanted = [(name, usual) for name in recording.outputs if isinstance(name, str)]
    wanted += [(name, (OutputMode.All, 1)) for name in recording.written_inputs.values()]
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


def results(recording: Recording, arrays: dict[str, np.ndarray]) -> Any:
    """Return what `forward` did, with the anchors' values for its tensors."""
    tensors = (
        joined(arrays[y]) if isinstance(y, str) else within_int32(y).to(narrow_dtype(y.dtype), copy=True)
        for y in recording.outputs
    )
    return rebuild(recording.result, (y.as_subclass(Result) for y in tensors))


def _return_type(mode: int, period: int) -> popart.AnchorReturnType:
    name = OutputMode(mode).name
    return popart.AnchorReturnType(name, period) if mode == OutputMode.EveryN else popart.AnchorReturnType(name)

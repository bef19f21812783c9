"""The ops that programs call as `torch.ops.poptorch.NAME`."""

from __future__ import annotations

import torch

from poptorch._options.store import require
from poptorch._recording.recorder import active

_TYPES = {
    "BOOL": torch.bool,
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "UINT8": torch.uint8,
}


def push_name_scope(name: str) -> None:
    """Like entering a `NameScope`, for use in a module's hooks."""
    if recorder := active.get():
        recorder.name_scopes.append(name)


def pop_name_scope() -> None:
    """End the scope that was pushed last."""
    if recorder := active.get():
        del recorder.name_scopes[-1:]


def internal_cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return a copy of the type that ONNX calls `dtype`."""
    require(dtype in _TYPES, f"internal_cast takes one of the types {list(_TYPES)}, not {dtype!r}.")
    return tensor.to(_TYPES[dtype], copy=True)


_LIBRARY = torch.library.Library("poptorch", "FRAGMENT")
for _function in (push_name_scope, pop_name_scope, internal_cast):
    _LIBRARY.define(_function.__name__ + torch.library.infer_schema(_function, mutates_args=()))
    _LIBRARY.impl(_function.__name__, _function, "CompositeImplicitAutograd")

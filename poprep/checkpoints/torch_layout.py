"""How PyTorch lays out the state of a module and of an optimizer."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.source import Source
from poprep.compiler import reserved
from poprep.files.dtypes import as_array, as_tensor, import_torch
from poprep.session.protocol import ModelState, ModelTensor


def is_module(target: Any) -> bool:
    """Tell whether `target` is a plain `torch.nn.Module`, without importing torch."""
    return bool((torch := sys.modules.get("torch")) and isinstance(target, torch.nn.Module))


def module_state(module: Any, variables: Mapping[int, str] | None = None) -> ModelState:
    """Describe a module's `state_dict`. `variables` names the variable that holds a tensor, by the tensor's `id`."""
    torch, state, holders = import_torch(), module.state_dict(keep_vars=True), dict(variables or {})

    def load(values: Mapping[str, Any]) -> None:
        part: Any = OrderedDict(values)
        part._metadata = getattr(state, "_metadata", None)  # Otherwise modules take it for an old release's state.
        module.load_state_dict(part, strict=False)

    tensors, extras = {}, {}
    for name, x in state.items():
        if not isinstance(x, torch.Tensor):
            extras[name] = _ExtraState(name, x, load)
        elif torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise popart_exception(f"{name!r} has no memory yet. Call to_empty(device='cpu'), or run a lazy module.")
        elif x.layout == torch.strided and not x.is_quantized:
            dtype = as_array(torch.empty(0, dtype=x.dtype), repr(name)).dtype
            read = partial(as_array, x, repr(name))
            tensors[name] = ModelTensor(holders.setdefault(id(x), name), tuple(x.shape), dtype, read)
    unsaved = {name for name, _ in module.named_buffers(remove_duplicate=False)} | state.keys()
    return ModelState(
        tensors,
        lambda arrays: load({name: as_tensor(x) for name, x in arrays.items()}),
        unsaved - tensors.keys(),
        extras,
    )


@dataclass
class _ExtraState:
    """An entry of a module's `state_dict` that is no tensor, as from `get_extra_state`."""

    name: str
    value: Any
    load: Callable[[Mapping[str, Any]], None]

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        self.load({self.name: state})


def optimizer_state_dict(source: Source) -> dict[str, Any]:
    """Return the whole `state_dict` of the source's optimizer, with the entries that lie among its tensors."""
    result, entries = source.extras.decode(source.extras.optimizer), defaultdict[int, dict[str, Any]](dict)
    for name, listed in source.listed.items():
        if listed.role == "optimizer_state" and name.startswith(reserved.ACCL):
            raise popart_exception(
                f"{source.label} has SGD's velocity in a combined accumulator, which PyTorch has no form of. Take "
                "only the weights, or train with use_combined_accum=False."
            )
        if listed.entry:
            (index, key), value = listed.entry, as_tensor(np.array(source[name]))
            entries[index][key] = value.flatten()[0] if key == "step" else value / (listed.scale or 1)
    for index, entry in sorted(entries.items()):
        if any(x.any() for x in entry.values()):  # PyTorch's is empty before the first step.
            if entry.keys() != {"momentum_buffer"}:
                entry.setdefault("step", import_torch().tensor(0.0))  # A rule that does not count never reads it.
            result["state"][index] = entry
    return result

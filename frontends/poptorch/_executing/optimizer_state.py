"""Keeping `optimizer.state`, in PyTorch's own layout, and the device's state equal.

After a step the device's copy is the newer, and is fetched when `optimizer.state` is next used. If that has been loaded
or edited, it is sent before the next step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from poprep.compiler import reserved
from poprep.compiler.optimizers import adam, sgd
from poprep.compiler.optimizers.base import Optimizer
from poprep.host.arrays import host_copy
from poprep.session import SessionCore
from poptorch import optim
from poptorch._guards.values import fingerprint
from poptorch._tensors import to_tensor
from poptorch._weights import host_view
from poptorch.poptorch_core import Error

Tensors = Mapping[str, torch.Tensor]

_ROLES = ("optimizer_state", "loss_scale")


class _LiveState(defaultdict[Any, Any]):
    """An optimizer's `state` that fills itself before it is used. A copy or a pickle of it is a plain defaultdict."""

    fetch: Callable[[], None] | None = None

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


def _fetching(name: str) -> Callable[..., Any]:
    def method(self: _LiveState, *args: Any, **kwargs: Any) -> Any:
        if fetch := self.fetch:
            self.fetch = None
            try:
                fetch()
            except BaseException:
                self.fetch = fetch
                raise
        return getattr(defaultdict, name)(self, *args, **kwargs)

    return method


for _name in str.split("""
    __contains__ __delitem__ __eq__ __getitem__ __iter__ __len__ __repr__ __setitem__ clear copy get items keys pop
    popitem setdefault update values
"""):
    setattr(_LiveState, _name, _fetching(_name))


class OptimizerState:
    """One executor's optimizer state. It is in `core`, and moves when the executor trains with another program."""

    def __init__(self) -> None:
        self.core: SessionCore | None = None
        self._optimizer: Any = None
        self._live = _LiveState(dict)
        self._known: Any = None
        """The fingerprint of the host's copy when it last equalled the device's."""
        self._trained: Tensors = {}
        self._layout: dict[str, tuple[str, str, float]] = {}
        self._steps = 0
        """Since the last fetch. Not every rule counts them on the device."""

    def send(
        self, optimizer: Any, rules: Optimizer, trained: Tensors, core: SessionCore, fresh: Mapping[str, np.ndarray]
    ) -> None:
        """Give `core` the optimizer's state, and the `fresh` values where it has none.

        A new optimizer that has no state takes over the last one's, since programs make one to change a setting.
        """
        old, layout = self._optimizer, dict(state_layout(rules, trained))
        inherits = optimizer is not old and type(optimizer) is type(old) and not _has_state(optimizer)
        is_current = self.core and (inherits or optimizer is old) and not self._is_edited()
        if is_current and self._fits(core, layout, trained):
            assert self.core
            if core is not self.core:
                core.weights.take_from(self.core.weights, _state_names(core))
            self.core = core
            if inherits:
                self._adopt(optimizer)
                self.note_steps(0)
            return
        if self.core and self.core.engine.store.is_intact and old.state is self._live:
            len(self._live)
        self._live.fetch = None
        if inherits:
            optimizer.state.update({x: dict(old.state[x]) for x in trained.values() if x in old.state})
        values = dict(fresh) | self.device_values(optimizer, layout, trained, core)
        if self.core and self.core is not core:
            self.core.weights.drop(_state_names(self.core))
        core.weights.store({name: values[name] for name in _state_names(core)})
        core.weights_from_host(_state_names(core))
        self.core, self._layout, self._trained, self._steps = core, layout, trained, 0
        self._adopt(optimizer)
        if isinstance(optimizer, optim.Optimizer):
            self.note_steps(0)

    def note_steps(self, count: int) -> None:
        """The device's state is now the newer."""
        self._steps += count
        self._live.fetch = partial(self._fetch, self._optimizer, self._live)

    def forget_device(self) -> None:
        """Send the state anew before the next step. What the device still holds of it is fetched first."""
        if self.core and self.core.engine.store.is_intact:
            len(self._live)
        self.core = self._live.fetch = None

    def _fits(self, core: SessionCore, layout: Any, trained: Tensors) -> bool:
        assert self.core
        if layout != self._layout or any(x is not self._trained.get(name) for name, x in trained.items()):
            return False
        old, new = self.core.program.variables, core.program.variables
        return core is self.core or [old[x] for x in _state_names(self.core)] == [new[x] for x in _state_names(core)]

    def _adopt(self, optimizer: Any) -> None:
        if optimizer is not self._optimizer or optimizer.state is not self._live:
            self._live = optimizer.state = _LiveState(dict, optimizer.state.items())
        self._optimizer, self._known = optimizer, _fingerprint(optimizer)

    def _is_edited(self) -> bool:
        if self._optimizer.state is not self._live:
            return True
        return self._live.fetch is None and _fingerprint(self._optimizer) != self._known

    def _fetch(self, optimizer: Any, state: _LiveState) -> None:
        if (core := self.core) is None:
            return
        names = _state_names(core)
        raw = {name: to_tensor(array) for name, array in core.weights_to_host(names).items()}
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, (weight, key, scale) in self._layout.items():
            if name in raw:
                has_one_group = self._trained[weight].shape == (1, *raw[name].shape)
                entries[weight][key] = _as_entry(raw[name][None] if has_one_group else raw[name], key, scale)
        for weight, entry in entries.items():
            before = state.get(self._trained[weight], {})
            if "momentum_buffer" not in entry or len(entry) > 1:
                entry.setdefault("step", torch.tensor(float(before.get("step", 0)) + self._steps))
            if before or self._steps or any(x.any() for x in entry.values()):  # PyTorch's is empty before a step.
                state[self._trained[weight]] = entry
        if isinstance(optimizer, optim.Optimizer):
            settings = [name for name, x in core.program.variables.items() if x.role == "hyperparameter"]
            optimizer._kept = {"ipu_state": raw, "ipu_param": {x: to_tensor(core.host[x].copy()) for x in settings}}
        if optimizer is self._optimizer:
            self._known, self._steps = _fingerprint(optimizer), 0

    def device_values(self, optimizer: Any, layout: Any, trained: Tensors, core: SessionCore) -> dict[str, np.ndarray]:
        """`state` decides. A device's own tensors add what that cannot express, and all if it was never filled."""
        raw, state = (getattr(optimizer, "_kept", None) or {}).get("ipu_state", {}), optimizer.state
        was_cleared = optimizer is self._optimizer and self._known[0] and self._known[1] == _fingerprint(optimizer)[1]
        values = {}
        for name in _state_names(core):
            weight, key, scale = layout.get(name, ("", "", 1))
            entry = state.get(trained[weight], {}) if weight else {}
            if entry.get(key) is not None:
                value = torch.as_tensor(entry[key])
                is_rounded = name in raw and torch.equal(_as_entry(raw[name], key, scale).to(value.dtype), value)
                value = raw[name] if is_rounded else value * scale if scale != 1 else value
            elif key == "step" and entry:
                value = torch.tensor(1.0)
            elif name in raw and not (weight and (state or was_cleared)):
                value = raw[name]
            elif name.startswith(reserved.ACCL) and state.get(trained[name.removeprefix(reserved.ACCL)]):
                raise Error("PyTorch's momentum cannot go into a combined accumulator. Set use_combined_accum=False.")
            else:
                continue
            variable = core.program.variables[name]
            values[name] = host_copy(host_view(value if value.dim() else value.expand(variable.host_shape), variable))
        return values


def state_layout(rules: Optimizer, trained: Tensors) -> Iterator[tuple[str, tuple[str, str, float]]]:
    """Yield each variable's name, with its weight, its key in PyTorch's state, and the factor that the device adds."""
    keys = {reserved.ACCL1: "square_avg", reserved.ACCL2: "grad_avg", reserved.ACCL3: "momentum_buffer"}
    if isinstance(rules, adam.Adam):
        keys = {reserved.ACCL1: "exp_avg", reserved.ACCL2: "exp_avg_sq"}
    elif isinstance(rules, sgd.Sgd):
        keys = {reserved.ACCL1: "momentum_buffer"}
    for weight in trained:
        scale = rules.specific[weight].get("velocityScaling")
        yield reserved.STEP + weight, (weight, "step", 1)
        for prefix, key in keys.items():
            yield prefix + weight, (weight, key, scale.value if scale else 1)


def _as_entry(value: torch.Tensor, key: str, scale: float) -> torch.Tensor:
    return value.flatten()[0] if key == "step" else value / scale if scale != 1 else value


def _has_state(optimizer: Any) -> bool:
    return bool(optimizer.state or getattr(optimizer, "_kept", None))


def _fingerprint(optimizer: Any) -> tuple[Any, int]:
    entries = {id(x): fingerprint(entry, {}) for x, entry in optimizer.state.items() if entry}
    return entries, id(getattr(optimizer, "_kept", None))


def _state_names(core: SessionCore) -> list[str]:
    return [name for name, variable in core.program.variables.items() if variable.role in _ROLES]

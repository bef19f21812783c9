"""Optimizers with the settings that only a device has, such as loss scaling, and with access to its state.

An executor never calls `step`: it reads the numbers, and the device updates the weights. A setting that is passed to
the constructor is a variable of the program. One that is left out, except `lr`, is compiled in until it first changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from poptorch._options.store import require

DeviceState = dict[str, dict[str, torch.Tensor]]

_ACCUMULATOR_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOMENT_TYPES = ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type")
_DEFAULTS = {
    "loss_scaling": 1.0,
    "max_grad_norm": math.inf,
    "bias_correction": True,
    "max_weight_norm": 65500.0,
    "use_tf_variant": False,
    "use_combined_accum": False,
    "velocity_accum_type": torch.float32,
    **dict.fromkeys(_MOMENT_TYPES, torch.float32),
}
"""Of the settings that belong to the optimizer rather than to its groups."""


class VariableAttributes:
    """Which of an optimizer's settings are variables from the start. Changing another compiles the model again."""

    def __init__(self, variable: Iterable[str], allowed: Iterable[str]) -> None:
        self._variable, self._allowed = set(variable), sorted(allowed)

    def isConstant(self, attr: str) -> bool:
        """Tell whether the setting is compiled in."""
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        """Compile the setting in."""
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        """Let the setting change after compiling."""
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        require(attr in self._allowed, f"Unknown attribute {attr}, allowed values: {self._allowed}")
        return attr


class Optimizer:
    """What this module's optimizers add to PyTorch's: a `state_dict` that holds the device's state."""

    variable_attrs: VariableAttributes
    loss_scaling: float
    _kept: DeviceState | None = None
    """The device's own tensors, as they were last fetched or loaded."""
    state: Any

    def _construct(self, base: Any, arguments: Mapping[str, Any]) -> None:
        """Pass what was given on to `base`, except for the settings that are the optimizer's own."""
        settings = {key: x for key, x in arguments.items() if key not in ("self", "params", "__class__")}
        given = {key: x for key, x in settings.items() if x is not None}
        own = {key: given.get(key, default) for key, default in _DEFAULTS.items() if key in settings}
        for key in (key for key in own if key.endswith("accum_type")):
            require(own[key] in _ACCUMULATOR_TYPES, f"{key} must be one of {_ACCUMULATOR_TYPES}, not {own[key]}.")
        base(self, arguments["params"], **{key: x for key, x in given.items() if key not in own})
        vars(self).update(own)
        self.variable_attrs = VariableAttributes(["lr", *given], settings)

    def state_dict(self) -> dict[str, Any]:
        """Return PyTorch's dict, plus the device's state as "ipu_state" and its hyper-parameters as "ipu_param".

        Both are None until a model has been compiled with this optimizer.
        """
        empty = {"ipu_state": None, "ipu_param": None}
        return {**torch.optim.Optimizer.state_dict(self), **(self._state() or empty)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. It reaches the device before the next step."""
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError(
                "Only IPU optimizer states can be loaded onto the IPU. This one lacks 'ipu_state' or 'ipu_param', so "
                "it does not come from an optimizer of poptorch.optim."
            )
        torch.optim.Optimizer.load_state_dict(self, dict(state))
        self._kept = None
        if state["ipu_state"] is not None:
            keys = ("ipu_state", "ipu_param")
            self._kept = {key: {name: x.clone() for name, x in state[key].items()} for key in keys}

    def has_state(self) -> bool:
        """Tell whether `state_dict` would hold a device's state."""
        return bool(self._state())

    def _state(self) -> DeviceState | None:
        len(self.state)  # Using it fetches the device's state, if that is the newer.
        return self._kept

    def __getstate__(self) -> dict[str, Any]:
        own = {key: x for key, x in vars(self).items() if key in (*_DEFAULTS, "variable_attrs")}
        return {**torch.optim.Optimizer.__getstate__(self), **own, "_kept": self._state()}


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with loss scaling and clipping of the gradients' joint norm.

    With `use_combined_accum` the velocity is also the gradient accumulator, and is kept times `velocity_scaling`.
    """

    use_combined_accum: bool
    accum_type: torch.dtype
    velocity_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._construct(SGD._start, locals())

    def _start(self, params: Any, velocity_scaling: float = 1.0, **settings: Any) -> None:
        torch.optim.SGD.__init__(self, params, **settings)
        self.defaults["velocity_scaling"] = velocity_scaling
        for group in self.param_groups:
            group.setdefault("velocity_scaling", velocity_scaling)


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with loss scaling, clipping of the gradients' joint norm, and types for its state."""

    accum_type: torch.dtype
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._construct(torch.optim.Adam.__init__, locals())


class AdamW(Optimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the additions of `Adam`, and optionally without bias correction."""

    bias_correction: bool
    accum_type: torch.dtype
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._construct(torch.optim.AdamW.__init__, locals())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters on the CPU, as the device would."""
        return super().step(closure) if self.bias_correction else _step_on_cpu(self, closure)


class LAMB(Optimizer, torch.optim.Optimizer):
    """AdamW whose step for each weight is scaled to that weight's norm, which counts up to `max_weight_norm`.

    A group whose "max_weight_norm" is 0 takes plain AdamW steps.
    """

    bias_correction: bool
    max_weight_norm: float
    accum_type: torch.dtype
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._construct(LAMB._start, locals())

    def _start(self, params: Any, **settings: Any) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
        torch.optim.Optimizer.__init__(self, params, defaults | settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters on the CPU, as the device would. Return what `closure` does."""
        return _step_on_cpu(self, closure)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with loss scaling and types for its state. `use_tf_variant` follows TensorFlow's."""

    accum_type: torch.dtype
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    use_tf_variant: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._construct(torch.optim.RMSprop.__init__, locals())


def _step_on_cpu(optimizer: AdamW | LAMB, closure: Callable[[], Any] | None) -> Any:
    loss = closure() if closure else None
    for group in optimizer.param_groups:
        limit = group.get("max_weight_norm", getattr(optimizer, "max_weight_norm", 0))
        for weight, gradient in ((x, x.grad) for x in group["params"] if x.grad is not None):
            state, (beta1, beta2), value = optimizer.state[weight], group["betas"], weight.detach()
            steps = state["step"] = state.get("step", 0) + 1
            gradient = -gradient if group.get("maximize") else gradient
            first = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
            second = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient**2
            if group.get("amsgrad"):
                second = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", second), second)
            if optimizer.bias_correction:
                first, second = first / (1 - beta1**steps), second / (1 - beta2**steps)
            update = first / (second.sqrt() + group["eps"]) + group["weight_decay"] * value
            size, length = value.norm().clamp(max=limit), update.norm()
            value -= group["lr"] * (size / length if size and length else 1) * update
    return loss

"""From the numbers in a torch optimizer to the compiler's own optimizer."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from poprep.compiler.optimizers import adam, adaptive, sgd
from poprep.compiler.optimizers.base import ClipGroup, Optimizer, Settings
from poprep.compiler.optimizers.hyper import Hyper
from poptorch import optim
from poptorch._tensors import device_dtype
from poptorch.poptorch_core import Error

_BASES = (optim.LAMB, torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop)
_MOMENTS = {"beta1": "betas", "beta2": "betas", "eps": "eps", "maxWeightNorm": "max_weight_norm"}
_KEYS: dict[type, Mapping[str, str]] = {
    torch.optim.SGD: {"momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov"},
    torch.optim.RMSprop: {"alpha": "alpha", "momentum": "momentum", "eps": "eps"},
}
"""For each of the compiler's settings besides the learning rate and the weight decay, PyTorch's name."""
_NOT_PER_GROUP = [key for key in optim._DEFAULTS if key != "max_weight_norm"]
_UNUSED_WEIGHT_NORM = 10.0


class Translator:
    """Translates an executor's optimizer at each call. A setting is compiled in until it is seen to change."""

    def __init__(self, scales_automatically: bool, is_relaxed: bool) -> None:
        self._variable = {"loss_scaling"} if scales_automatically else set()
        self._is_relaxed = is_relaxed
        self._numbers: dict[str, list[Any]] = {}
        self._key: Any = None

    def translate(self, optimizer: Any, trained: Mapping[str, torch.Tensor]) -> Optimizer:
        """Return the compiler's optimizer. It is the object that was returned last, if nothing has changed."""
        groups = optimizer.param_groups
        numbers = {key: [_number(group.get(key)) for group in groups] for key in optimizer.defaults}
        numbers |= {key: [_own(optimizer, key), *(group.get(key) for group in groups)] for key in optim._DEFAULTS}
        members = [list(map(id, group["params"])) for group in groups]
        key = type(optimizer), numbers, members, {name: id(x) for name, x in trained.items()}
        if key != self._key:
            if not self._is_relaxed:
                _check_groups(optimizer)
            self._variable |= {
                name
                for name, old in self._numbers.items()
                if name != "nesterov" and any(a != b for a, b in zip(old, numbers.get(name, ())))
            }
            self._result = _translate(optimizer, trained, self._variable | _variable_settings(optimizer))
            self._key, self._numbers = key, numbers
        return self._result


def base_of(optimizer: Any) -> type:
    """Return the supported class that the optimizer belongs to. Raise AssertionError if there is none."""
    for base in _BASES:
        if isinstance(optimizer, base):
            return base
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}. Use SGD, Adam, AdamW or RMSprop from torch.optim or "
        "poptorch.optim, or poptorch.optim.LAMB."
    )


def needs_running_mean(optimizer: Any) -> bool:
    """A sum of many gradients would overflow a float16 accumulator."""
    return _own(optimizer, "accum_type") == torch.float16 and not _own(optimizer, "use_combined_accum")


def check_steps_as_its_base(optimizer: Any, steps_per_call: int) -> None:
    """Refuse Python code that would take part in each update on a CPU. Hooks after the step can run between calls."""
    step, base = inspect.unwrap(type(optimizer).step), base_of(optimizer).__name__
    if step.__module__.partition(".")[0] not in ("torch", "poptorch"):
        raise Error(
            f"{step.__qualname__} cannot run on a device, which would update as {base} does. Pass a plain {base}, and "
            "do the rest on the model's weights between calls."
        )
    if optimizer._optimizer_step_pre_hooks:
        raise Error(
            "The optimizer has a hook that runs before its step, but the gradients never reach the host. To clip them, "
            "use max_grad_norm of poptorch.optim. To change them otherwise, register a hook on the parameters."
        )
    if optimizer._optimizer_step_post_hooks and steps_per_call > 1:
        raise Error(
            f"The optimizer has a hook that runs after each step, but a call takes {steps_per_call} steps. Set "
            "deviceIterations(1), or remove the hook and call it yourself."
        )


def _translate(optimizer: Any, trained: Mapping[str, torch.Tensor], variable: set[str]) -> Optimizer:
    base = base_of(optimizer)
    keys = {"learningRate": "lr", "weightDecay": "weight_decay", **_KEYS.get(base, _MOMENTS)}
    if base is torch.optim.SGD:
        keys["velocityScaling"] = "velocity_scaling" if _own(optimizer, "use_combined_accum") else "loss_scaling"
    scale = _setting("loss_scaling", _own(optimizer, "loss_scaling"), variable)
    if not scale.value:
        raise Error("The optimizer's loss_scaling is 0, but gradients are divided by it. Make it positive.")

    def settings(group: Mapping[str, Any]) -> Settings:
        _check_supported(group)
        limit = _own(optimizer, "max_weight_norm") if base is optim.LAMB else _UNUSED_WEIGHT_NORM
        given = {"max_weight_norm": limit, **optimizer.defaults, **group, "loss_scaling": scale.value}
        if not given.get("momentum"):
            given["dampening"] = 0
        return {
            key: _setting(name, given[name][key == "beta2"] if name == "betas" else given[name], variable)
            for key, name in keys.items()
        }

    names = {id(tensor): name for name, tensor in trained.items()}
    specific: dict[str, Settings] = {}
    for group in optimizer.param_groups:
        specific |= dict.fromkeys((names[id(x)] for x in group["params"] if id(x) in names), settings(group))
    limit = _own(optimizer, "max_grad_norm")
    clipping = (ClipGroup(None, float(limit)),) if math.isfinite(limit) else ()
    rules = _construct(optimizer, base, (settings({}), specific, replace(scale, scale_power=1), clipping))
    return replace(rules, joins_groups=True)


def _construct(optimizer: Any, base: type, common: tuple[Any, Any, Hyper, Any]) -> Optimizer:
    total, first, second, velocity = (
        device_dtype(_own(optimizer, key)) for key in (*optim._MOMENT_TYPES, "velocity_accum_type")
    )
    if base is torch.optim.SGD:
        defaults, specific, *_ = common
        groups = [defaults, *specific.values()]
        if not all(group["dampening"].is_zero for group in groups):
            return sgd.TorchSgd(*common, total, True, velocity)
        has_momentum = [not group["momentum"].is_zero for group in groups]
        if _own(optimizer, "use_combined_accum"):
            return sgd.Sgd(*common, None, False, None)
        return sgd.Sgd(*common, total, any(has_momentum), velocity if any(has_momentum) else None)
    if base is torch.optim.RMSprop:
        kind: Any = "CenteredRMSProp" if _shared(optimizer, "centered") else "RMSProp"
        return adaptive.Adaptive(*common, total, kind, True, (first, second, first), _own(optimizer, "use_tf_variant"))
    kind = ("Lamb" if base is optim.LAMB else "Adam") + ("" if _own(optimizer, "bias_correction") else "NoBias")
    is_coupled = base is torch.optim.Adam and not _shared(optimizer, "decoupled_weight_decay")
    return adam.Adam(*common, total, kind, is_coupled, (first, second), False)


def _variable_settings(optimizer: Any) -> set[str]:
    """Return the names of the settings that are variables from the start, as they are upstream."""
    if isinstance(optimizer, optim.Optimizer):
        return optimizer.variable_attrs._variable - {"nesterov"}
    usual = inspect.signature(base_of(optimizer)).parameters
    groups = [optimizer.defaults, *optimizer.param_groups]
    names = {"weight_decay", "momentum", "dampening", "eps"} & usual.keys()
    return {"lr", *(name for name in names if any(group[name] != usual[name].default for group in groups))}


def _setting(name: str, value: Any, variable: set[str]) -> Hyper:
    if not float(value) >= 0:
        raise Error(f"The optimizer's {name} is {float(value):g}, but it must be 0 or more.")
    return Hyper(float(np.float32(float(value))), name not in variable)


def _number(value: Any) -> Any:
    """Schedulers change a tensor in place."""
    return value.tolist() if isinstance(value, torch.Tensor) else tuple(value) if isinstance(value, list) else value


def _own(optimizer: Any, key: str) -> Any:
    return getattr(optimizer, key, optim._DEFAULTS[key])


def _shared(optimizer: Any, key: str) -> bool:
    values = {bool(group.get(key)) for group in optimizer.param_groups}
    if len(values) > 1:
        raise ValueError(f"'{key}' must be the same in all of the optimizer's parameter groups.")
    return values.pop()


def _check_groups(optimizer: Any) -> None:
    for key in _NOT_PER_GROUP:
        if any(group.get(key, _own(optimizer, key)) != _own(optimizer, key) for group in optimizer.param_groups):
            raise Error(
                f"A parameter group sets '{key}', but that belongs to the whole optimizer. Pass it to an optimizer of "
                "poptorch.optim. To have it ignored, call relaxOptimizerAttributesChecks() on the Options."
            )


def _check_supported(group: Mapping[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError("Only non-amsgrad Adam/AdamW optimizers are supported.")
    if group.get("maximize"):
        raise ValueError("An optimizer with maximize=True is not supported. Minimise the negated loss instead.")

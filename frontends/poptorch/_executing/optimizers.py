"""From the numbers in a torch optimizer to a PopART optimizer."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

import popart
from poptorch import optim
from poptorch._logging import logger

_BASES = (optim.LAMB, torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop)
_KEYS: dict[type, Mapping[str, str]] = {
    torch.optim.SGD: {"momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov"},
    torch.optim.Adam: {"beta1": "betas", "beta2": "betas", "eps": "eps"},
    torch.optim.AdamW: {"beta1": "betas", "beta2": "betas", "eps": "eps"},
    optim.LAMB: {"beta1": "betas", "beta2": "betas", "eps": "eps", "maxWeightNorm": "max_weight_norm"},
    torch.optim.RMSprop: {"alpha": "alpha", "momentum": "momentum", "eps": "eps"},
}
"""For each of PopART's settings besides the learning rate and the weight decay, PyTorch's name."""
_ALWAYS_CONSTANT = ("betas", "alpha", "nesterov")
_NOT_PER_GROUP = [key for key in optim._DEFAULTS if key != "max_weight_norm"]
_TYPES = {
    torch.float32: popart.DataType.FLOAT,
    torch.float16: popart.DataType.FLOAT16,
    torch.bfloat16: popart.DataType.BFLOAT16,
}


def base_of(optimizer: Any) -> type:
    """Return the supported class that the optimizer belongs to. Raise AssertionError if there is none."""
    for base in _BASES:
        if isinstance(optimizer, base):
            return base
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}. Use SGD, Adam, AdamW or RMSprop from torch.optim or "
        "poptorch.optim, or poptorch.optim.LAMB."
    )


def variable_settings(optimizer: Any, scales_automatically: bool) -> frozenset[str]:
    """Return the names of the settings that may change after compiling."""
    base = base_of(optimizer)
    names = {"lr", "weight_decay", "loss_scaling", "velocity_scaling", *_KEYS[base].values()}
    if isinstance(optimizer, optim.Optimizer):
        variable = {name for name in names if not optimizer.variable_attrs.isConstant(name)}
    else:
        usual, groups = inspect.signature(base).parameters, [optimizer.defaults, *optimizer.param_groups]
        may_vary = (names & usual.keys()).difference(_ALWAYS_CONSTANT)
        variable = {"lr", *(name for name in may_vary if any(g[name] != usual[name].default for g in groups))}
    return frozenset(variable | {"loss_scaling"} if scales_automatically else variable)


def needs_running_mean(optimizer: Any) -> bool:
    """A sum of many gradients would overflow a float16 accumulator."""
    is_half = getattr(optimizer, "accum_type", None) == torch.float16
    return is_half and not getattr(optimizer, "use_combined_accum", False)


def translate(optimizer: Any, trained: Mapping[str, torch.Tensor], variable: frozenset[str]) -> popart.Optimizer:
    """Return the PopART optimizer. Each of the `trained` parameters gets the values of its group, if it has one."""
    base = base_of(optimizer)
    keys = {"learningRate": "lr", "weightDecay": "weight_decay", **_KEYS[base]}
    if base is torch.optim.SGD:
        keys["velocityScaling"] = "velocity_scaling" if _own(optimizer, "use_combined_accum") else "loss_scaling"

    def settings(group: Mapping[str, Any]) -> dict[str, tuple[float, bool]]:
        _check_supported(group)
        given = {"max_weight_norm": _own(optimizer, "max_weight_norm"), **group, "loss_scaling": scale}
        return {
            key: (float(given[name][int(key[-1]) - 1] if name == "betas" else given[name]), name not in variable)
            for key, name in keys.items()
        }

    scale = _own(optimizer, "loss_scaling")
    defaults = {
        key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}": value
        for key, value in settings(optimizer.defaults).items()
    }
    result = _construct(optimizer, base, defaults | {"lossScaling": (scale, "loss_scaling" not in variable)})
    names = {id(tensor): name for name, tensor in trained.items()}
    for group in optimizer.param_groups:
        values = settings(group)
        for name in (names[id(x)] for x in group["params"] if id(x) in names):
            result.insertSpecific(name, values)
    return result


def warn_of_ignored(optimizer: Any, trained: Mapping[str, torch.Tensor], is_relaxed: bool) -> None:
    """Warn of what the optimizer would do on a CPU, but not on a device."""
    given = {id(x) for group in optimizer.param_groups for x in group["params"]}
    if others := [name for name, x in trained.items() if id(x) not in given]:
        logger.warning(
            f"The optimizer was not given {', '.join(others[:8])}{' and more' * (len(others) > 8)}, but a device "
            "trains them too, with the optimizer's defaults. To freeze a parameter, set its requires_grad to False."
        )
    step = inspect.unwrap(type(optimizer).step)
    if step.__module__.partition(".")[0] not in ("torch", "poptorch"):
        logger.warning(f"{step.__qualname__} is never run: a device updates as {base_of(optimizer).__name__} does.")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        logger.warning("The optimizer's step hooks are never run.")
    for key in () if is_relaxed else _NOT_PER_GROUP:
        if any(group.get(key, _own(optimizer, key)) != _own(optimizer, key) for group in optimizer.param_groups):
            logger.warning(f"'{key}' in a parameter group is ignored. Set it on an optimizer of poptorch.optim.")


def warn_of_clipping(optimizer: Any, settings: popart.SessionOptions) -> None:
    """PopART clips SGD's step after the momentum, but before the divisions by the loss scale and the batch."""
    if base_of(optimizer) is torch.optim.SGD and math.isfinite(_own(optimizer, "max_grad_norm")):
        factor = _own(optimizer, "loss_scaling") * settings.getGlobalReplicationFactor() * settings.accumulationFactor
        if factor != 1 or any(group["momentum"] for group in optimizer.param_groups):
            logger.warning(
                "As on an IPU, SGD's max_grad_norm limits the velocity or, without momentum, the sum of all "
                "micro-batches' scaled gradients. Adam and AdamW clip the mean gradient, as PyTorch does."
            )


def _construct(optimizer: Any, base: type, values: Mapping[str, Any]) -> popart.Optimizer:
    limit = _own(optimizer, "max_grad_norm")
    clipping = [popart.ClipNormSettings.clipAllWeights(limit)] if math.isfinite(limit) else []
    accumulator, first, second, velocity = (
        _TYPES[_own(optimizer, key)] for key in (*optim._MOMENT_TYPES, "velocity_accum_type")
    )
    l2, decay = popart.WeightDecayMode.L2Regularization, popart.WeightDecayMode.Decay
    if base is torch.optim.SGD:
        if _own(optimizer, "use_combined_accum"):
            return popart.SGD(values, clipping, popart.SGDAccumulatorAndMomentum.Combined)
        return popart.SGD(values, clipping, popart.SGDAccumulatorAndMomentum.Separate, accumulator, velocity)
    if base is torch.optim.RMSprop:
        mode = popart.AdaptiveMode["CenteredRMSProp" if _shared(optimizer, "centered") else "RMSProp"]
        return popart.Adaptive(values, mode, l2, accumulator, first, second, first, _own(optimizer, "use_tf_variant"))
    name = ("Lamb" if base is optim.LAMB else "Adam") + ("" if _own(optimizer, "bias_correction") else "NoBias")
    is_coupled = base is torch.optim.Adam and not _shared(optimizer, "decoupled_weight_decay")
    return popart.Adam(values, popart.AdamMode[name], l2 if is_coupled else decay, accumulator, first, second, clipping)


def _own(optimizer: Any, key: str) -> Any:
    return getattr(optimizer, key, optim._DEFAULTS[key])


def _shared(optimizer: Any, key: str) -> bool:
    values = {bool(group.get(key)) for group in optimizer.param_groups}
    if len(values) > 1:
        raise ValueError(f"'{key}' must be the same in all of the optimizer's parameter groups.")
    return values.pop()


def _check_supported(group: Mapping[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError("Only non-amsgrad Adam/AdamW optimizers are supported.")
    if group.get("maximize"):
        raise ValueError("An optimizer with maximize=True is not supported. Minimise the negated loss instead.")

"""The arguments of one call: finding their tensors, splitting those into micro-batches, and comparing two calls."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from poprep_collectives import Grouping
from poptorch._guards.values import Names, argument_fingerprint
from poptorch._options.store import require
from poptorch._tensors import device_dtype, to_array, to_tensor
from poptorch._trees import leaves, rebuild
from poptorch.enums import CommGroupType
from poptorch.options import Options
from poptorch.poptorch_core import Error

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


class Arguments:
    """Values are known by their parameters' names, so it does not matter which are given by position."""

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._signature, parameters = signature, signature.parameters.values()
        self._is_variadic = any(x.kind is _Parameter.VAR_POSITIONAL for x in parameters)
        names = [x.name for x in parameters if x.kind in _POSITIONAL]
        names += [f"#{index}" for index in range(len(names), len(args))]
        self._positional, self._named = names[: len(args)], list(kwargs)
        self._extra = sum(name.startswith("#") for name in names)
        if repeated := sorted(kwargs.keys() & self._positional):
            raise Error(f"Parameter {repeated[0]} was passed more than once: by position and by name.")
        self.values = dict(zip(names, args)) | dict(kwargs)
        for x in parameters:
            if x.name in self.values or x.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
                continue
            if x.default is x.empty:
                raise Error(f"Mandatory parameter {x.name} missing from the call of `forward`.")
            self.values[x.name] = x.default
            if isinstance(x.default, torch.Tensor) and x.kind is not _Parameter.POSITIONAL_ONLY:
                self._named.append(x.name)  # It is an input, so a later call may give another value.
        self._leaves = {name: dict(leaves(value, name)) for name, value in self.values.items()}
        self.tensors = {
            path: x
            for name in (*self._positional, *self._named)
            for path, x in self._leaves[name].items()
            if isinstance(x, torch.Tensor)
        }
        """By their paths, such as `batch['ids']`."""

    def micro_batch(self, options: Options) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and type that `forward` sees of each tensor."""
        count, types = options._micro_batches, {}
        for path, x in self.tensors.items():
            if not x.numel():
                raise Error(f"Zero-sized tensors are unsupported (Got shape {list(x.shape)}) for {path}.")
            require(
                (len(x) if x.dim() else 1) % count == 0,
                f"Invalid batch dimension: In the input {x.shape}, the batch dimension ({len(x) if x.dim() else 1}) "
                f"must be a multiple of Options.deviceIterations({options.device_iterations}) * "
                f"(Options.replicationFactor({options.replication_factor}) / "
                f"Options.inputReplicaGrouping.input_group_size({options.input_group_size})) * "
                f"Options.Training.gradientAccumulation({options.Training.gradient_accumulation}) = {count} because "
                f"it is used to calculate the batch size which will be executed on the device. The input is {path}.",
            )
            device_dtype(x.dtype)
            types[path] = ((len(x) // count, *x.shape[1:]) if x.dim() else ()), x.dtype
        return types

    def call_with(self, tensors: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments, with these tensors in place of their own."""
        replacements = (tensors[path] for path in self.tensors)
        args = tuple(rebuild(self.values[name], replacements) for name in self._positional)
        return args, {name: rebuild(self.values[name], replacements) for name in self._named}

    def without_data(self) -> Arguments:
        """Return arguments of the same form whose tensors take no memory."""
        empty = {path: torch.zeros((), dtype=x.dtype).expand(x.shape) for path, x in self.tensors.items()}
        return Arguments(self._signature, *self.call_with(empty))

    def split(self, path: str, shape: tuple[int, ...], options: Options) -> np.ndarray:
        """Return one input as [micro-batches, replicas, *shape], with 1 for the replicas if all get the same."""
        array = to_array(self.tensors[path], f"the input {path}").reshape(-1, options._input_groups, *shape)
        return array if 1 in (options.input_group_size, array.shape[1]) else array[:, input_grouping(options).group_of]

    def write_back(self, path: str, array: np.ndarray, options: Options) -> None:
        """Give the caller's tensor the values that `forward` left in each of its micro-batches."""
        tensor = self.tensors[path]
        tensor.detach().copy_(to_tensor(array[:, input_grouping(options).members[:, 0]]).reshape(tensor.shape))

    def facts(self, names: Names) -> dict[str, Any]:
        """Return what a recording depends on: each tensor's shape and type, and everything else by value."""
        return {
            f"the argument {path}": (x.shape, x.dtype) if path in self.tensors else argument_fingerprint(x, names)
            for found in self._leaves.values()
            for path, x in found.items()
        } | {f"the type of {name}": type(x) for name, x in self.values.items() if not isinstance(x, torch.Tensor)}

    def check_may_recompile(self, earlier: Sequence[Arguments]) -> None:
        """Raise the errors that programs expect of an inference executor, given what it was compiled for."""
        for path, x in self.tensors.items():
            shapes = [other.tensors[path].shape for other in earlier if path in other.tensors]
            alike = [shape for shape in shapes if len(shape) == x.dim() > 0 and shape[1:] == x.shape[1:]]
            if alike == shapes != [] and all(shape[0] < len(x) for shape in alike) and path not in self.values:
                _refuse(f"Shape mismatch for {path}: expected {alike[0]} but got {x.shape}.")
        if self._is_variadic:
            self._check_like(earlier[0])

    def _check_like(self, compiled: Arguments) -> None:
        if self._extra < compiled._extra:
            _refuse(
                f"Number of positional arguments mismatch: expected {len(compiled._positional)} arguments but got "
                f"{len(self._positional)}."
            )
        if missing := [name for name in compiled.values if name not in self.values]:
            _refuse(f"Missing arguments: {', '.join(missing)}.")
        for name, expected, given in ((name, x, self.values[name]) for name, x in compiled.values.items()):
            if isinstance(expected, torch.Tensor) and given is None:
                _refuse(f"Type mismatch for {name}: expected {type(expected)} but got {type(given)}.")
            if type(expected) is type(given) is int and expected != given:
                _refuse(f"Value mismatch for {name}: expected {expected} but got {given}.")


def _refuse(difference: str) -> NoReturn:
    raise Error(f"{difference} As on an IPU, this change needs destroy(), after which the next call compiles anew.")


def input_grouping(options: Options) -> Grouping:
    """Return which of this process's replicas get the same micro-batch."""
    stride = options._input_groups if options.input_cgt == CommGroupType.Orthogonal else 1
    return Grouping.strided(options.replication_factor, stride, options.input_group_size)

"""The arguments of one call: finding their tensors, splitting those into micro-batches, and comparing two calls."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from poprep_collectives import Grouping
from poptorch._options.store import require
from poptorch._tensors import device_dtype, narrow_dtype, to_array, to_tensor
from poptorch._trees import leaves, rebuild
from poptorch.enums import CommGroupType
from poptorch.options import Options
from poptorch.poptorch_core import Error

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


class Arguments:
    """Values are known by their parameters' names, so it does not matter which are given by position."""

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        parameters = signature.parameters.values()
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

    def without_data(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return arguments of the same form whose tensors take no memory."""
        return self.call_with({p: torch.zeros((), dtype=x.dtype).expand(x.shape) for p, x in self.tensors.items()})

    def split(self, path: str, shape: tuple[int, ...], options: Options) -> np.ndarray:
        """Return one input as [micro-batches, replicas, *shape], with 1 for the replicas if all get the same."""
        array = to_array(self.tensors[path], f"the input {path}").reshape(-1, options._input_groups, *shape)
        return array if 1 in (options.input_group_size, array.shape[1]) else array[:, _input_grouping(options).group_of]

    def write_back(self, path: str, array: np.ndarray, options: Options) -> None:
        """Give the caller's tensor the values that `forward` left in each of its micro-batches."""
        tensor = self.tensors[path]
        tensor.detach().copy_(to_tensor(array[:, _input_grouping(options).members[:, 0]]).reshape(tensor.shape))

    def check_like(self, compiled: Arguments) -> None:
        """Raise Error unless these arguments suit a program that was compiled for the others."""
        if self._extra != compiled._extra:
            _refuse(
                f"Number of positional arguments mismatch: expected {len(compiled._positional)} arguments but got "
                f"{len(self._positional)}."
            )
        if missing := [name for name in compiled.values if name not in self.values]:
            _refuse(f"Missing arguments: {', '.join(missing)}.")
        if unexpected := [name for name in self.values if name not in compiled.values]:
            _refuse(f"Unexpected arguments: {', '.join(unexpected)}.")
        for name, expected in compiled._leaves.items():
            given = self._leaves[name]
            if expected.keys() != given.keys():
                _refuse(f"Structure mismatch for {name}: expected {', '.join(expected)} but got {', '.join(given)}.")
            for path in expected:
                _compare(path, expected[path], given[path])


def _compare(path: str, expected: Any, given: Any) -> None:
    if isinstance(expected, torch.Tensor) != isinstance(given, torch.Tensor):
        _refuse(f"Type mismatch for {path}: expected {type(expected)} but got {type(given)}.")
    if not isinstance(expected, torch.Tensor):
        if not _is_same(expected, given):
            _refuse(f"Value mismatch for {path}: expected {expected} but got {given}.")
    elif narrow_dtype(expected.dtype) != narrow_dtype(given.dtype):
        _refuse(f"Data type mismatch for {path}: expected {expected.dtype} but got {given.dtype}.")
    elif expected.shape != given.shape:
        _refuse(f"Shape mismatch for {path}: expected {expected.shape} but got {given.shape}.")


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    has_own_equality = type(a).__eq__ is not object.__eq__
    if not has_own_equality and type(a) is type(b) and hasattr(a, "__dict__") and not callable(a):
        return vars(a) == vars(b)
    return a is b or bool(a == b)


def _refuse(difference: str) -> None:
    raise Error(
        f"{difference} A model is compiled for the arguments of its first call; destroy() lets it compile anew."
    )


def _input_grouping(options: Options) -> Grouping:
    stride = options._input_groups if options.input_cgt == CommGroupType.Orthogonal else 1
    return Grouping.strided(options.replication_factor, stride, options.input_group_size)

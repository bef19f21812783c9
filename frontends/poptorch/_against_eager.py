"""One step of a copy of an executor's model, on replicas and in eager PyTorch, compared module by module."""

from __future__ import annotations

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook

from ipusim.ops.random import KeepMask, Sample
from ipusim.site import MAIN
from poprep.compiler.reserved import GRADIENT
from poprep.tracing.matching import Tolerance
from poprep.tracing.outline import Exact
from poprep.tracing.traces import Trace
from poprep.tracing.watching import trace
from poptorch._arguments import Arguments
from poptorch._trees import tensors_of
from poptorch.enums import ConnectionType, ReductionType
from poptorch.options import Options
from poptorch.poptorch_core import Error

_DIFFERS = "differs from eager PyTorch's on the whole batch"
_DROPOUT_SETTINGS = ("dropout", "drop_prob", "drop_rate", "layerdrop", "pdrop")


class _Result(NamedTuple):
    """The first output of one call of a module, in eager PyTorch."""

    module: str
    value: torch.Tensor
    gradients: list[torch.Tensor]


def first_mismatch(executor: Any, arguments: Arguments, rtol: float, atol: float) -> str | None:
    """Describe the first module, in the order in which they run, whose result or gradient differs."""
    if executor._sharings:
        raise Error(
            "Eager PyTorch cannot run a model with grouped weights. Trace it and its uncut form on one replica, and "
            "compare those with poprep.first_difference and a tolerance."
        )
    model, options, steps = executor._model, _one_step(executor.options), executor.options.device_iterations
    groups = executor._optimizer.param_groups if executor._optimizer else []
    learnt = {id(x) for group in groups for x in group["params"] if x.requires_grad}
    weights = [name for name, x in model.named_parameters() if id(x) in learnt]
    ours, theirs = _without_dropout(model), _without_dropout(model)

    def batch() -> tuple[tuple[Any, ...], dict[str, Any]]:
        tensors = {path: x[: len(x) // steps] if x.dim() else x for path, x in arguments.tensors.items()}
        return arguments.call_with({path: x.detach().clone() for path, x in tensors.items()})

    with torch.random.fork_rng([]), torch.enable_grad():
        traced, outputs, gradients = _on_replicas(type(executor), ours, options, weights, *batch())
        results, returned = _eagerly(theirs, *batch())
        if weights:
            returned[_loss_index(traced, outputs)].sum().backward()
    is_mean = options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean
    check = _Check(traced, is_mean, Tolerance(rtol, atol))

    def mismatches() -> Iterator[str]:
        for result, call in _numbered(results):
            yield from check.tensor(f"result of the module {result.module!r}", result.module, call, result.value)
        for index, (name, value) in enumerate(zip(outputs, returned)):
            yield from check.tensor(f"model's output {index}", name, 0, value)
        unchecked = dict(gradients)
        for result, call in reversed(list(_numbered(results))):
            if result.value.dim():  # Every replica starts from the gradient 1 of its own loss.
                for gradient in result.gradients:
                    subject = f"gradient of the output of the module {result.module!r}"
                    yield from check.tensor(subject, GRADIENT + result.module, call, gradient)
            for name in [x for x in unchecked if x.rpartition(".")[0] == result.module and not call]:
                yield from check.weight(name, unchecked.pop(name), theirs.get_parameter(name).grad)
        for name, gradient in unchecked.items():
            yield from check.weight(name, gradient, theirs.get_parameter(name).grad)

    return next(mismatches(), None)


def _one_step(given: Options) -> Options:
    options = given.clone().deviceIterations(1).useIpuModel(True).connectionType(ConnectionType.Always)
    options.Training.setAutomaticLossScaling(False)
    options._values["anchored_tensors"] = {}
    return options


def _without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    """Return a copy. The two sides would draw different masks."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    for module in twin.modules():
        for key, value in vars(module).items():
            is_ratio = key.endswith(_DROPOUT_SETTINGS) or (key == "p" and "Drop" in type(module).__name__)
            if is_ratio and isinstance(value, float):
                setattr(module, key, 0.0)
    return twin


def _on_replicas(
    wrap: Callable[..., Any],
    model: torch.nn.Module,
    options: Options,
    weights: list[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Trace, list[str], dict[str, torch.Tensor | None]]:
    """Return the trace of a step, the names of the model's outputs, and the gradients that the optimizer gets."""
    # After one step, SGD's momentum is the gradient, accumulated and reduced.
    optimizer = torch.optim.SGD(map(model.get_parameter, weights), lr=1e-3, momentum=0.5) if weights else None
    twin = wrap(model, options, optimizer)
    try:
        twin.compile(*args, **kwargs)
        for op in twin._runner().compiled.core.program.entries[MAIN].region.walk():
            if isinstance(op.op, KeepMask | Sample):
                raise Error(
                    f"{op} draws other random numbers than eager PyTorch would. Turn it off for this comparison. "
                    "Dropout modules are turned off for you."
                )
        outputs = [x if isinstance(x, str) else "" for x in twin._runner().variant.interface.outputs]
        modules = [prefix + name for name, _ in model.named_modules() for prefix in ("", GRADIENT)]
        with trace(twin, map(Exact, [*modules, *outputs, "loss"]), budget_mb=math.inf) as traced:
            twin(*args, **kwargs)
    finally:
        twin.destroy()
    state = optimizer.state if optimizer else {}
    return traced, outputs, {name: state[model.get_parameter(name)].get("momentum_buffer") for name in weights}


def _eagerly(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[_Result], list[torch.Tensor]]:
    names, results = {module: name for name, module in model.named_modules() if name}, []

    def note(module: torch.nn.Module, _: Any, output: Any) -> None:
        for y in tensors_of(output)[:1] if module in names else ():
            results.append(result := _Result(names[module], y.detach().clone(), []))
            if y.requires_grad:
                y.register_hook(result.gradients.append)

    with register_module_forward_hook(note):
        return results, tensors_of(model(*args, **kwargs))


def _numbered(results: list[_Result]) -> Iterator[tuple[_Result, int]]:
    calls: Counter[str] = Counter()
    for result in results:
        yield result, calls[result.module]
        calls[result.module] += 1


def _loss_index(traced: Trace, outputs: list[str]) -> int:
    """The recording has chosen the loss. It is one of the outputs, or the sum of one."""
    points = traced.recorded()[0].points
    loss = next(point for point in points if "loss" in point.names)
    for point in [loss, *(points[x] for x in loss.reads if loss.site.name.endswith("Loss"))]:
        for index in (index for index, name in enumerate(outputs) if name in point.names):
            return index
    raise Error("To compare gradients with eager PyTorch's, `forward` must return its loss.")


class _Check:
    """Elements agree within the tolerance of the larger of their own size and their tensor's typical one."""

    def __init__(self, traced: Trace, is_mean: bool, tolerance: Tolerance) -> None:
        self._record, self._is_mean, self._tolerance = traced.recorded()[0], is_mean, tolerance
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, point in enumerate(self._record.points):
            for name in dict.fromkeys(point.names if point.has_values else ()):
                self._numbers[name].append(number)

    def tensor(self, subject: str, name: str, call: int, expected: torch.Tensor) -> Iterator[str]:
        """A result that the program does not hold, such as a constant, is passed over."""
        is_gradient = name.startswith(GRADIENT)
        for number in self._numbers[name][:: -1 if is_gradient else 1][call : call + 1]:
            sample, wanted = self._record.sample(number), _array(expected)
            assert sample.values is not None
            rows = sample.values.swapaxes(0, 1).reshape(sample.digests.size, *sample.point.shape).astype(np.float64)
            rows = rows / len(rows) if is_gradient and self._is_mean else rows
            gaps = [self._gap(*pair) for pair in _readings(rows, wanted, is_gradient, self._is_mean)]
            if gaps and all(gaps):
                where = sample.point.site.describe(sample.point.op)
                yield f"The {subject} {_DIFFERS}: {gaps[0]}. It comes from {where}."

    def weight(self, name: str, gradient: torch.Tensor | None, expected: torch.Tensor | None) -> Iterator[str]:
        if (either := gradient if expected is None else expected) is not None:
            pair = (_array(torch.zeros_like(either) if x is None else x) for x in (gradient, expected))
            if gap := self._gap(*pair):
                module = name.rpartition(".")[0]
                yield f"The gradient of {name!r}, in the module {module!r}, {_DIFFERS}: {gap}."

    def _gap(self, found: np.ndarray, expected: np.ndarray) -> str:
        finite = np.abs(expected[np.isfinite(expected)])
        excess = self._tolerance.excess(found, expected, np.fmax(np.abs(expected), finite.sum() / max(finite.size, 1)))
        if not excess.any():
            return ""
        index = np.unravel_index(excess.argmax(), excess.shape)
        which = (
            f"{np.count_nonzero(excess)} of {excess.size} elements, and element {list(map(int, index))}"
            if index
            else "it"
        )
        return f"{which} is {found[index]:.7g} against {expected[index]:.7g}"


def _readings(
    rows: np.ndarray, whole: np.ndarray, is_gradient: bool, is_mean: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each way in which the micro-batches' values may make up the whole batch's, with what it should equal."""
    if rows.shape[1:] == whole.shape:
        yield from ((x, whole) for x in ([rows.sum(0)] if is_gradient else [rows.mean(0), rows.sum(0)][: 2 - is_mean]))
    elif rows.size == whole.size and rows.ndim == whole.ndim + 1:
        axis = next(axis for axis, length in enumerate(whole.shape) if length != rows.shape[axis + 1])
        yield np.concatenate(rows, axis).reshape(whole.shape), whole
        yield np.sort(rows, None), np.sort(whole, None)  # The batch axis may be merged with an earlier one.


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()

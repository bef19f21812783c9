"""Recording one call of a module: its weights and inputs go in, and a forward Model comes out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from ipusim.garbage import collector_paused
from ipusim.graph import Tensor
from ipusim.ops.shape import Assign, Detach, Identity
from ipusim.ops.transfer import HostLoad
from ipusim.site import Site
from ipusim.state import Stream
from ipusim.types import TensorType
from poprep.training.model import Model
from poptorch._arguments import Arguments
from poptorch._recording.environment import one_at_a_time, recording
from poptorch._recording.gradients import CustomGradients
from poptorch._recording.loss import add_loss
from poptorch._recording.memory import Memory
from poptorch._recording.placing import Layout
from poptorch._recording.recomputation import mark_checkpointed
from poptorch._recording.recorder import Recorder
from poptorch._tensors import device_dtype
from poptorch._torch_internals import FakeTensor
from poptorch._trees import rebuild, tensors_of
from poptorch._weights import Weight
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors


@dataclass
class Recording:
    """A recorded `forward`. Tensors are given by their names in `model`."""

    model: Model
    layout: Layout
    loss: str | None
    inputs: dict[str, str]
    """By their paths among the arguments."""
    written_inputs: dict[str, str]
    """The last value of each input that `forward` writes to, by its path."""
    result: Any
    """What `forward` returned, with placeholders for its tensors."""
    outputs: list[str | torch.Tensor]
    """For each of those tensors its name or, if it is a constant, its value."""
    written_weights: frozenset[str]
    fixed_buffers: dict[str, np.ndarray]
    """The buffers whose values `forward` read in Python."""


@one_at_a_time()
@collector_paused()
def record(
    module: torch.nn.Module, weights: Sequence[Weight], arguments: Arguments, options: Options, training: bool
) -> Recording:
    """Run the module once on one micro-batch without data. What its `forward` raises passes through."""
    recorder = Recorder(options, training)
    recorder.gradients = CustomGradients(recorder)
    initial = {weight.name: weight.host_value() for weight in weights}
    with torch.inference_mode(False), torch.enable_grad(), _standing_in(module, weights) as tensors:
        with _as_errors():
            variables = {weight.name: _add_weight(recorder, weight, initial[weight.name]) for weight in weights}
            inputs = {path: _add_input(recorder, *type) for path, type in arguments.micro_batch(options).items()}
        loaded = {path: cast(Tensor, recorder.value(x)) for path, x in inputs.items()}
        args, kwargs = arguments.call_with(inputs)
        with recording(recorder, module):
            if training:
                recorder.gradients.add_hooks_of_parameters(module)
            result = module(*args, **kwargs)
        _check_not_rebound(weights, tensors)
        outputs = [x.detach().clone() if recorder.is_constant(x) else _output(recorder, x) for x in tensors_of(result)]
        written = {path: _copied(recorder, x).id for path, x in inputs.items() if recorder.alias(x).memory.writes}
        _check_overlap(recorder, options, list(loaded.values()), outputs)
        loss = _prepare_training(recorder, module, options, result) if training else None
        for weight in weights:
            _store_writes(recorder, weight, *variables[weight.name], options)
    graph = recorder.graph
    named = {x.id: x for x in (*recorder.ir.variables(), *graph.tensors.values())}
    return Recording(
        Model(recorder.ir, graph, named, recorder.seeds),
        recorder.placer.finish(recorder.ir),
        loss,
        {path: x.id for path, x in loaded.items()},
        written,
        rebuild(result, (torch.empty(0) for _ in itertools.count())),
        [y.id if isinstance(y, Tensor) else y for y in outputs],
        frozenset(name for name, (_, memory) in variables.items() if memory.writes),
        recorder.fixed_buffers,
    )


@contextmanager
def _standing_in(module: torch.nn.Module, weights: Sequence[Weight]) -> Iterator[dict[str, torch.Tensor]]:
    """Give each weight one replica's shape and blank memory. The objects stay, so every reference to one counts."""
    tensors = {weight.name: weight.tensor for weight in weights}
    data = {name: x.data for name, x in tensors.items()}
    attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
    tables = [(table, dict(table)) for part in module.modules() for table in (part._parameters, part._buffers)]
    try:
        for weight in weights:
            weight.tensor.data = torch.empty(weight.variable.type.shape, dtype=weight.tensor.dtype)
        yield tensors
    finally:
        for name, x in tensors.items():
            x.data = data[name]
        for table, before in tables:
            table.clear()
            table.update(before)
        for table, before in attributes:  # What `forward` kept of its results has no data.
            for key in [key for key, x in table.items() if x is not before.get(key) and _holds_fakes(x)]:
                del table[key]
                table.update({key: before[key]} if key in before else {})


def _holds_fakes(x: Any) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_of(x))


def _add_weight(recorder: Recorder, weight: Weight, initial: np.ndarray) -> tuple[Tensor, Memory]:
    """A frozen weight is a variable too, so that the host can replace it. No gradient reaches it, so it stays."""
    variable = recorder.ir.main.add_variable(weight.variable, initial)
    if weight.kind == "Buffer" and weight.variable.grouping.count == 1:
        recorder.buffers.add(variable)
    with recorder.graph.building(Site()):
        value = variable if weight.is_trained or not recorder.training else Detach()(variable)
    return variable, recorder.bind(weight.tensor, value).memory


def _add_input(recorder: Recorder, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count, type = len(recorder.ir.streams), TensorType(shape, device_dtype(dtype))
    name = recorder.ir.unique_name(f"input/{count}" if count else "input")
    recorder.ir.streams[name] = Stream(name, type, "in")
    (value,) = recorder.graph.add(HostLoad(name, type), [], Site(), names=[name]).outputs
    return recorder.new_tensor(value, torch.float32 if dtype == torch.float64 else dtype)


def _output(recorder: Recorder, tensor: torch.Tensor) -> Tensor:
    """An anchor on a variable would show it after the update, so a weight that is returned is copied."""
    value = cast(Tensor, recorder.value(tensor))
    if value.producer and "onnx" in value.producer.notes:
        return value
    return _copied(recorder, tensor)


def _copied(recorder: Recorder, tensor: torch.Tensor) -> Tensor:
    value = cast(Tensor, recorder.value(tensor))
    readers = [node.site for node in value.consumers if "onnx" in node.notes]
    with recorder.building("Output", readers[0] if readers else recorder.placer.last_site):
        return cast(Tensor, Identity()(value))


def _prepare_training(recorder: Recorder, module: torch.nn.Module, options: Options, result: Any) -> str:
    """Add what the backward pass needs, and return the name of the loss."""
    loss = add_loss(recorder, result)
    mark_checkpointed(recorder, options)
    with recording(recorder, module):
        recorder.gradients.finish(loss)
    return loss.id


def _store_writes(recorder: Recorder, weight: Weight, variable: Tensor, memory: Memory, options: Options) -> None:
    """Keep what `forward` wrote to a weight. Its readers, and the backward pass, get the value from before."""
    if not memory.writes:
        return
    if weight.name in recorder.fixed_buffers:
        raise Error(
            f"The model reads the buffer '{weight.name}' in Python and also changes it, but `forward` runs only once. "
            "Keep the value in tensors. For a batch norm, set a momentum.",
            location=recorder.write_sites[memory].source,
        )
    may_drift = memory in recorder.own_statistics or weight.is_statistic or not weight.tensor.is_floating_point()
    if options.broadcast_buffers and options._input_groups * options.Distributed.numProcesses > 1 and not may_drift:
        raise Error(
            "PopTorch does not support broadcasting buffers. If your model is able to tolerate buffers becoming out of "
            "sync between replicas, you can disable buffer broadcasting using "
            f"poptorch.Options.broadcastBuffers(False). The model writes to '{weight.name}'.",
            location=recorder.write_sites[memory].source,
        )
    graph, readers = recorder.graph, list(dict.fromkeys(variable.consumers))
    copy = graph.add(Identity(), [variable], Site())
    for node in readers:
        for index in [i for i, x in enumerate(node.inputs) if x is variable]:
            node.connect(index, copy.outputs[0])
    new = copy.outputs[0] if memory.value is variable else cast(Tensor, memory.value)
    with recorder.building("Assign", recorder.write_sites[memory]):
        graph.add(Assign(), [variable, cast(Tensor, recorder.detached(new))], writes=0).after.append(copy)


def _check_not_rebound(weights: Sequence[Weight], tensors: Mapping[str, torch.Tensor]) -> None:
    for weight in weights:
        if (now := weight.table.get(weight.key)) is not tensors[weight.name]:
            change = "removed from the model" if now is None else "set to another tensor"
            raise Error(
                f"{weight.kind} {weight.name} is {change} when calling the forward method. To change it, write to it "
                "in place, for example with copy_."
            )


def _check_overlap(recorder: Recorder, options: Options, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> None:
    marked = {kind: cast(list[Tensor], values) for kind, values in recorder.overlapped.items()}
    sources = [x.producer.inputs[0] for x in marked["input"] if x.producer]
    for source in sources:
        if source not in inputs:
            raise Error("poptorch.set_overlap_for_input applied on a node which is not a tensor input to the model.")
        if len(source.consumers) > 1:
            raise Error(
                "poptorch.set_overlap_for_input must be the only op applied to an input. This is not the case for "
                f"input {inputs.index(source)} to the model."
            )
    if any(y.consumers or not any(y is output for output in outputs) for y in marked["output"]):
        raise Error("poptorch.set_overlap_for_output applied on a node which is not a tensor output to the model.")
    if not any(marked.values()):
        return
    if options._strategy._pipelines:
        raise Error(
            "Overlapped IO is not supported with poptorch.PipelinedExecution. If you are using only one IPU, please "
            "switch to poptorch.ShardedExecution."
        )
    if not (options.TensorLocations.exists("io_tiles") or options._Popart.options.get("numIOTiles")):
        raise Error(
            "No IO tiles allocated. You must allocate at least 32 IO tiles using "
            "poptorch.Options().TensorLocations.numIOTiles."
        )

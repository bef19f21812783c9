"""Recording one call of a module: its weights and inputs go in, and a forward Model comes out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch

from ipusim.garbage import collector_paused
from ipusim.graph import Tensor
from ipusim.ops.shape import Identity
from ipusim.state import Variable
from ipusim.types import TensorType
from poprep.compiler.training.editing import downstream
from poprep.compiler.training.model import Model
from poptorch._arguments import Arguments
from poptorch._guards.reads import Guard, Place, Write
from poptorch._recording.environment import one_at_a_time, recording
from poptorch._recording.generators import GeneratorDraws
from poptorch._recording.gradients import CustomGradients
from poptorch._recording.interface import Interface, Kept
from poptorch._recording.loss import add_loss
from poptorch._recording.recomputation import mark_checkpointed
from poptorch._recording.recorder import Recorder
from poptorch._recording.state import ModelState
from poptorch._substitutions import substituted
from poptorch._tensors import device_dtype
from poptorch._trees import rebuild, tensors_of
from poptorch._weights import Weights
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors


@dataclass
class Recording:
    """A recorded `forward`."""

    model: Model
    loss: str | None
    interface: Interface
    guards: list[Guard]
    """The Python state that it has read."""
    written: list[str]
    """The weights that it writes to."""


@one_at_a_time()
@collector_paused()
@substituted()
def record(
    module: torch.nn.Module,
    weights: Weights,
    variables: Mapping[str, Variable],
    arguments: Arguments,
    options: Options,
    training: bool,
    generators: GeneratorDraws,
) -> Recording:
    """Run the module once on one micro-batch without data. What its `forward` raises passes through."""
    recorder = Recorder(options, training)
    recorder.gradients, recorder.generators = CustomGradients(recorder), generators
    state = ModelState(recorder, weights, variables)
    with torch.inference_mode(False), torch.enable_grad(), _off_meta(), state.standing_in():
        with _as_errors():
            inputs = {path: _add_input(recorder, *type) for path, type in arguments.micro_batch(options).items()}
        loaded = {path: cast(Tensor, recorder.value(x)) for path, x in inputs.items()}
        args, kwargs = arguments.call_with(inputs)
        with state.reads.watching(module, arguments.values):
            with recording(recorder, module):
                if training:
                    recorder.gradients.add_hooks_of_parameters(module)
                result = module(*args, **kwargs)
            outputs = [
                x.detach().clone() if recorder.is_constant(x) else _output(recorder, x) for x in tensors_of(result)
            ]
            template = rebuild(result, (torch.empty(0) for _ in itertools.count()))
            written = {path: _copied(recorder, x).id for path, x in inputs.items() if recorder.alias(x).memory.writes}
            _check_overlap(recorder, options, list(loaded.values()), outputs)
            loss = _prepare_training(recorder, module, options, result) if training else None
        writes = [(x, _kept(recorder, state, x, list(loaded.values()), options)) for x in state.other_writes()]
        state.store_writes(options)
    graph = recorder.graph
    named = {x.id: x for x in (*recorder.ir.variables(), *graph.tensors.values())}
    interface = Interface(
        recorder.placer.finish(recorder.ir),
        {path: x.id for path, x in loaded.items()},
        written,
        template,
        [y.id if isinstance(y, Tensor) else y for y in outputs],
        state.fixed_buffers(),
        state.rebound,
        writes,
    )
    model = Model(recorder.ir, graph, named, recorder.seeds)
    return Recording(model, loss, interface, list(state.reads.guards.values()), state.written)


def _off_meta() -> AbstractContextManager[Any]:
    """Inside `with torch.device("meta")`, the constants that `forward` makes would have no values."""
    return torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()


def _kept(
    recorder: Recorder, state: ModelState, write: Write, inputs: Sequence[Tensor], options: Options
) -> list[Kept | torch.Tensor]:
    """Make an output of each result in what `forward` has stored."""
    items: list[Kept | torch.Tensor] = []
    for tensor in tensors_of(write.value):
        if recorder.is_constant(tensor) or state.is_weight(tensor):
            items.append(tensor)
            continue
        if recorder.alias(tensor).memory.graph is not recorder.graph:
            raise Error(f"{write.label} is given a tensor of a loop, a branch or a backward pass. Return it instead.")
        value = _copied(recorder, tensor)
        items.append(kept := Kept(value.id, tensor.dtype, value in downstream(recorder.graph, inputs)))
        is_read = isinstance(write.target, Place) and write.target.key in state.reads.guards
        if is_read and kept.depends_on_inputs and options._micro_batches > 1:
            raise Error(
                f"`forward` reads {write.label} and leaves a result there for the next call, but each call has "
                f"{options._micro_batches} micro-batches. Start it as a tensor of the shape that it keeps."
            )
    return items


def _add_input(recorder: Recorder, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count, type = len(recorder.ir.streams), TensorType(shape, device_dtype(dtype))
    name = recorder.ir.unique_name(f"input/{count}" if count else "input")
    return recorder.new_tensor(recorder.add_input(name, type), torch.float32 if dtype == torch.float64 else dtype)


def _output(recorder: Recorder, tensor: torch.Tensor) -> Tensor:
    """An anchor on a variable would show it after the update, so a weight that is returned is copied."""
    value = cast(Tensor, recorder.value(tensor))
    if value.producer and value.producer.origin:
        return value
    return _copied(recorder, tensor)


def _copied(recorder: Recorder, tensor: torch.Tensor) -> Tensor:
    value = cast(Tensor, recorder.value(tensor))
    readers = [node.site for node in value.consumers if node.origin]
    with recorder.building("Output", readers[0] if readers else recorder.placer.last_site):
        return cast(Tensor, Identity()(value))


def _prepare_training(recorder: Recorder, module: torch.nn.Module, options: Options, result: Any) -> str:
    """Add what the backward pass needs, and return the name of the loss."""
    loss = add_loss(recorder, result)
    mark_checkpointed(recorder, options)
    with recording(recorder, module):
        recorder.gradients.finish(loss)
    return loss.id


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

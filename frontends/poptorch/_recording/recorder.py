"""The state of one recording, and how ops enter its Graph."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from ipusim.graph import Graph, Node, Tensor
from ipusim.notes import Kind, Origin
from ipusim.op import as_tuple
from ipusim.ops.creation import Full
from ipusim.ops.random import RandomUniform
from ipusim.ops.shape import Detach, Identity
from ipusim.site import Site
from ipusim.types import INT32, is_float
from ipusim.value import Value
from poprep.compiler.building import ModelBuilder
from poprep.compiler.evaluation import NotStatic, evaluate_into
from poptorch._recording.memory import Alias, Detached, Memory, UnseenWrite
from poptorch._recording.placing import Placer
from poptorch._tensors import to_tensor, torch_dtype
from poptorch._torch_internals import Computed, FakeTensor, FakeTensorMode, fake_tensor, is_transformed, unrecorded
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors

if TYPE_CHECKING:
    from poptorch._recording.generators import GeneratorDraws
    from poptorch._recording.gradients import CustomGradients
    from poptorch._recording.host_random import HostDraws

_NOT_THE_MODEL = ("torch", "poptorch", "contextlib", "random", "secrets")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(str.split("Addbmm Addmm Addmv Baddbmm Bmm Convolution Dot GroupedMm Mm Mv"), "product"),
    **dict.fromkeys(("Cat", "Clone", "Identity", "Nop"), "view"),
    **dict.fromkeys(("NativeGroupNorm", "NativeLayerNorm"), "norm"),
    **dict.fromkeys(("NativeBatchNorm", "SyncBatchNorm"), "batch_norm"),
    **dict.fromkeys(("Softmax", "LogSoftmax"), "softmax"),
    **dict.fromkeys(("NllLossForward", "NllLoss2DForward"), "likelihood"),
    "IdentityLoss": "loss",
}

active: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
"""The recording that is under way."""


class Recorder(ModelBuilder):
    """Holds the Graph, and what each tensor that `forward` has touched stands for."""

    gradients: CustomGradients
    draws: HostDraws
    generators: GeneratorDraws

    def __init__(self, options: Options, training: bool) -> None:
        super().__init__(options._total_replicas)
        self.training = training
        self.placer = Placer(options._strategy)
        self.strided_group_norm = bool(options._Popart.options.get("groupNormStridedChannelGrouping"))
        self._excluded_files = options.toDict().get("source_location_excludes", ())
        self.buffers: set[Tensor] = set()
        """The variables whose values `forward` may read in Python."""
        self.fixed_buffers: set[str] = set()
        """Those whose values it has read."""
        self.outer_values: dict[Graph, dict[Memory, Value | None]] = defaultdict(dict)
        """For each subgraph, what the memories outside it held before it wrote to them."""
        self.fake_mode = FakeTensorMode(allow_fallback_kernels=False)
        self.modules: list[str] = []
        """The names of the modules that are running, outermost first."""
        self.name_scopes: list[str] = []
        self.names_modules = options._names_modules
        self.losses: list[Value] = []
        """The results of PyTorch's loss functions and of `identity_loss`."""
        self.identity_losses: list[Value] = []
        self.checkpoints: list[range] = []
        """The serial numbers of the nodes in each call of `torch.utils.checkpoint`."""
        self.causal_masks: dict[torch.Size, torch.Tensor] = {}
        """All layers share these, or the host and the report would count one for each."""
        self.unsupported: dict[str, None] = {}
        self.write_sites: dict[Memory, Site] = {}
        self.own_statistics: set[Memory] = set()
        """Batch norms' running statistics, which are meant to differ between replicas."""
        self.overlapped: dict[str, list[Value]] = {"input": [], "output": []}
        self.convolutions: int | None = None
        """How many the open MultiConv holds."""
        self._roles: dict[str, str] = {}
        """What each file on the stack is to `_lines`, which runs for every op."""
        self._known: dict[Tensor, np.ndarray] = {}
        self._aliases: dict[int, Alias] = {}
        self._seen: list[torch.Tensor] = []
        """Keeps every tensor in `_aliases` alive, or a later one could get its id, and with that its value."""

    @property
    def stops_gradients(self) -> bool:
        """Whether autograd would ignore the ops that run now, although the model is being trained."""
        return self.training and not torch.is_grad_enabled()

    @property
    def tracks_gradients(self) -> bool:
        """Whether the ops that run now will be differentiated."""
        return self.training and torch.is_grad_enabled()

    def memories(self) -> list[Memory]:
        """Return those of all tensors so far."""
        return list(dict.fromkeys(alias.memory for alias in self._aliases.values()))

    def alias(self, tensor: torch.Tensor) -> Alias:
        """Return what the tensor stands for. A real one that is seen for the first time is a constant."""
        if id(tensor) not in self._aliases:
            if isinstance(tensor, FakeTensor):
                raise self.error(
                    "The model uses a tensor that an earlier compilation left behind, and which has no data. Do not "
                    "keep results of `forward` from one call for the next, except in a buffer."
                )
            if is_transformed(tensor):
                raise self.error(
                    f"The call {self.describe_caller()} cannot be recorded inside torch.func.vmap. Give the tensors a "
                    "batch axis instead, or use a Python loop."
                )
            self.add(Alias(tensor, Memory(tensor, self.micro_batch)))
        return self._aliases[id(tensor)]

    def add(self, alias: Alias, tensor: torch.Tensor | None = None) -> Alias:
        """Let `tensor`, by default the alias's own, stand for it."""
        self._seen.append(alias.tensor if tensor is None else tensor)
        self._aliases[id(self._seen[-1])] = alias
        return alias

    def detach(self, tensor: torch.Tensor) -> None:
        """Let no gradient flow from the tensor's later uses to what it has been made from."""
        if self.training and tensor.is_floating_point():
            alias = self.alias(tensor)
            self.add(Detached(tensor, alias.memory, alias))

    def bind(self, tensor: torch.Tensor, value: Value | None) -> Alias:
        """Give the tensor a memory of its own, with this value, or with None its own data."""
        return self.add(Alias(tensor, Memory(tensor, self.graph, value)))

    def new_tensor(self, value: Value, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a tensor that holds `value`. Integers show as int64, which PyTorch's ops accept everywhere."""
        dtype = dtype or (torch.int64 if value.dtype == INT32 else torch_dtype(value.dtype))
        with unrecorded():
            return self.bind(fake_tensor(self.fake_mode, value.shape, dtype), value).tensor

    def is_constant(self, tensor: torch.Tensor) -> bool:
        """Tell whether the tensor really holds its data."""
        return self.alias(tensor).memory.value is None

    def read(self, tensor: torch.Tensor) -> Value:
        """Return the tensor's present value. Call it within `building`."""
        return self.alias(tensor).read(self._place)

    def write(self, tensor: torch.Tensor, new: Value) -> None:
        """Replace the tensor's value, for all its aliases. Call it within `building`."""
        alias = self.alias(tensor)
        self.note_write(alias.memory)
        if self.training and is_float(new.dtype) and self.stops_gradients:
            new = UnseenWrite()(alias.read(self._place), Detach()(new))
        alias.write(new, self._place)
        self.write_sites[alias.memory] = self.graph.site

    def note_write(self, memory: Memory) -> None:
        """Call this before a write, which must be undone when the open subgraph ends if the memory lies outside it."""
        if memory.graph is not self.graph:
            self.outer_values[self.graph].setdefault(memory, memory.value)

    def detached(self, value: Value) -> Value:
        """Return the value, with no gradient flowing through it."""
        return Detach()(value) if self.training and is_float(value.dtype) else value

    @contextmanager
    def subgraph(self, name: str) -> Iterator[Graph]:
        """Record the block into a new Graph. Afterwards the memories outside it hold what they held before."""
        with super().subgraph(name) as graph:
            try:
                yield graph
            finally:
                for memory, value in self.outer_values[graph].items():
                    memory.replace(value)

    @contextmanager
    def building(self, op_type: str, site: Site | None = None, **notes: Any) -> Iterator[None]:
        """Add the ops that are called inside the block to the Graph, as one op of the user's."""
        graph, start, (source, *calls) = self.graph, next(self.ir.serials), self._lines()
        scope = [*(self.modules[-1:] if self.names_modules else ()), *self.name_scopes]
        name = "/".join(filter(None, [*scope, op_type]))
        site = replace(
            site or self.placer.site(source),
            name=name,
            source=source,
            module="".join(self.modules[-1:]),
            calls=tuple(calls),
        )
        with _as_errors(source), graph.building(site):
            yield
        _mark([node for node in self.added_since(start) if node.site is site], op_type, notes)

    def emit(self, op_type: str, build: Callable[..., Any], *tensors: torch.Tensor | None, **notes: Any) -> Any:
        """Record `build(*values)`, and return a tensor for its result, or a list for a sequence of results."""
        with unrecorded(), self.building(op_type, **notes):
            results = build(*(None if x is None else self.read(x) for x in tensors))
            values = [self.detached(y) if self.stops_gradients else y for y in as_tuple(results)]
        with unrecorded():  # Programs, and PyTorch's own hooks, ask whether a tensor requires a gradient.
            outputs = Computed.apply(lambda: tuple(map(self.new_tensor, values)), *tensors)
        return outputs[0] if isinstance(results, Value) else list(outputs)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Note that the block's ops are inside a checkpoint."""
        start = next(self.ir.serials)
        yield
        self.checkpoints.append(range(start, next(self.ir.serials)))

    def value(self, tensor: torch.Tensor, op_type: str = "Identity") -> Value:
        """Return the tensor's present value, from outside `building`."""
        with unrecorded(), self.building(op_type, self.placer.last_site):
            return self.read(tensor)

    def name(self, tensor: torch.Tensor, name: str) -> None:
        """Let a trace find the tensor's present value by this name."""
        with unrecorded():
            if (alias := self._aliases.get(id(tensor))) and alias.memory.value is not None and not tensor.is_complex():
                value = self.value(tensor, "View") if alias.parent else alias.memory.value
                cast(Tensor, value).aliases += (name,)

    def known(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a real tensor with this one's data. Raise Error unless that follows from constants and buffers."""
        if self.is_constant(tensor):
            return tensor
        array = self._evaluated(cast(Tensor, self.value(tensor)))
        with unrecorded():
            return to_tensor(array).to(tensor.dtype, copy=True)

    def _evaluated(self, x: Tensor) -> np.ndarray:
        if (certain := _certain_comparison(x)) is not None:
            return certain
        try:
            with _as_errors():
                self.fixed_buffers |= {y.id for y in evaluate_into(self._known, x, self.buffers) if y.variable}
        except NotStatic:
            raise self.error(
                f"The model needs a tensor's value in Python, {self.describe_caller()}, but `forward` runs only once "
                "and without data. Use torch.where, poptorch.cond or poptorch.dynamic_slice, or pass the value as a "
                "plain argument."
            ) from None
        return self._known[x]

    def source(self) -> str:
        """Return `file:line` of the innermost caller outside PyTorch and this package."""
        return self._lines()[0]

    def _lines(self) -> list[str]:
        """Return the model's line, then those that led to it from the outermost `forward`."""
        lines: list[str] = []
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if (role := self._roles.get(file := frame.f_code.co_filename)) is None:
                role = self._roles[file] = self._role(file, frame.f_globals.get("__name__", ""))
            if role == "start" and lines:
                return lines
            if role == "model":
                lines.append(sys.intern(f"{file}:{frame.f_lineno}"))  # Each node keeps its whole stack.
        return lines[:1] or [""]  # No line of the model is running, so the first is the executor's caller.

    def _role(self, file: str, module: str) -> str:
        is_other = module.partition(".")[0] in _NOT_THE_MODEL or any(x in file for x in self._excluded_files)
        return "start" if module == "poptorch._recording.model" else "" if is_other else "model"

    def describe_caller(self) -> str:
        """Name the running module and the model's line, for a message."""
        module = f"in module '{self.modules[-1]}' " if self.modules and self.modules[-1] else ""
        return f"{module}at {self.source()}"

    def error(self, message: str) -> Error:
        """Return an Error that points at the model's line."""
        return Error(message, location=self.source())

    @property
    def _place(self) -> tuple[Graph, int | None, int | None, int | None]:
        site = self.graph.site
        return self.graph, site.ipu, site.stage, site.phase


def _certain_comparison(x: Tensor) -> np.ndarray | None:
    """Return the value of `torch.rand(...) < p` if it needs no draw, as in a LayerDrop whose probability is 0."""
    if not (x.producer and x.producer.op.name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")):
        return None
    draw, bound = map(_source_op, x.producer.inputs)
    if not (isinstance(draw, RandomUniform) and isinstance(bound, Full)) or draw.low < bound.value < draw.high:
        return None
    return np.full(x.shape, (bound.value > draw.low) == x.producer.op.name.startswith("Less"))


def _source_op(x: Tensor) -> Any:
    return x.producer and (_source_op(x.producer.inputs[0]) if isinstance(x.producer.op, Identity) else x.producer.op)


def _mark(nodes: Sequence[Node], operation: str, notes: Any) -> None:
    inside = set(nodes)
    inputs = tuple(x.id for node in nodes for x in node.inputs if x.producer not in inside)
    outputs = tuple(y.id for node in nodes[-1:] for y in node.outputs)
    origin = Origin(operation, _KINDS.get(operation, "other"), inputs, outputs)
    for node in nodes:
        node.origin = origin
        node.notes.update(notes)

"""Recording the gradients that a program writes itself: `autograd.Function.backward`, and hooks.

While `forward` runs, each of them gets a CustomGradient node. Afterwards those that the loss's gradient reaches are
called once, last first as in PyTorch, on gradients without data. Autodiff copies what they record.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.utils.hooks import RemovableHandle

from ipusim.graph import Graph, Node, Tensor
from ipusim.op import as_tuple
from ipusim.ops.shape import Identity
from ipusim.site import Site
from ipusim.value import Value
from poprep.compiler.training.editing import redirect
from poptorch._recording.gradient_ops import Backward, CustomGradient, SavedForBackward
from poptorch._recording.loss import gradient_path
from poptorch._recording.recorder import Recorder
from poptorch._torch_internals import FakeTensor, hooks_added_by, unrecorded
from poptorch.poptorch_core import Error

Hook = Callable[..., Any]
Gradients = Sequence[torch.Tensor | None]


@dataclass
class _Rule:
    """The Python function that gives a CustomGradient node's gradients."""

    name: str
    node: Node
    dtypes: list[torch.dtype]
    """Those of the node's outputs."""
    function: Callable[[Gradients], Gradients]


@dataclass
class _Hooked:
    """A tensor with hooks."""

    node: Node
    readings: list[Value]
    hooks: OrderedDict[int, Hook]


class CustomGradients:
    """The custom gradients of one recording."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.materializes: dict[Any, bool] = {}
        """What each Function's context has been told by `set_materialize_grads`."""
        self.seen_nodes: dict[Any, str] = {}
        """The nodes of PyTorch's own ops that the model has got from `grad_fn`, and where."""
        self._rules: list[_Rule] = []
        self._hooked: dict[Value, _Hooked] = {}

    def apply_function(self, kind: Any, apply: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call an `autograd.Function`, whose results then get their gradient from its `backward`."""
        recorder, arguments = self.recorder, [*args, *kwargs.values()]
        sources = {i: x for i, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.requires_grad}
        values = [recorder.value(x) for x in sources.values()]  # Before `forward` can write to them.
        result = apply(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        tracked = {i: y for i, y in enumerate(outputs) if isinstance(y, torch.Tensor) and y.requires_grad}
        if not (sources and tracked):
            return result
        context: Any = next((y.grad_fn for y in tracked.values() if isinstance(y.grad_fn, kind._backward_cls)), None)
        if context is None:
            raise recorder.error(f"{kind.__qualname__} writes to a view in place. Pass it a clone of the view.")
        name = f"{kind.__qualname__}.backward"

        def backward(given: Gradients) -> Gradients:
            known = {i: dy for i, dy in zip(tracked, given) if dy is not None}
            missing = _zeros_like if self.materializes.get(context, True) else lambda y: None
            dys = tuple(known[i] if i in known else missing(y) for i, y in enumerate(outputs))
            for hook in hooks_added_by(context.register_prehook):
                dys = hook(dys) or dys
            dxs = as_tuple(context.apply(*dys))
            if len(dxs) < len(arguments) or any(dx is not None for dx in dxs[len(arguments) :]):
                raise Error(f"{name} returned {len(dxs)} gradients, but `forward` took {len(arguments)} arguments.")
            for hook in hooks_added_by(context.register_hook):  # A module's backward hooks are among these.
                dxs = hook(tuple(dx if i in sources else None for i, dx in enumerate(dxs)), dys) or dxs
            return [dxs[i] for i in sources]

        with unrecorded(), recorder.building(kind.__name__):
            results = CustomGradient(len(tracked)).apply(*map(recorder.read, tracked.values()), *values)
            for y, value in zip(tracked.values(), results):
                if any(y is x for x in arguments):
                    recorder.write(y, value)
                else:  # It may be a view of an argument, but then PyTorch forbids writes to either.
                    recorder.bind(y, value)
        node = cast(Node, cast(Tensor, results[0]).producer)
        self._rules.append(_Rule(name, node, [y.dtype for y in tracked.values()], backward))
        return result

    def add_hook(self, tensor: torch.Tensor, hook: Hook, name: str) -> RemovableHandle:
        """Pass the whole gradient of the tensor's present value through `hook`."""
        recorder = self.recorder
        recorder.value(tensor)
        readings = recorder.alias(tensor).readings
        if (value := readings[0]) not in self._hooked:
            hooks: OrderedDict[int, Hook] = OrderedDict()

            def backward(given: Gradients) -> Gradients:
                (gradient,) = given
                for each in hooks.values():
                    gradient = gradient if (new := each(gradient)) is None else new
                return [gradient]

            node = recorder.graph.add(CustomGradient(1), [cast(Tensor, value)] * 2, Site(source=recorder.source()))
            self._hooked[value] = _Hooked(node, readings, hooks)
            self._rules.append(_Rule(name, node, [tensor.dtype], backward))
        handle = RemovableHandle(self._hooked[value].hooks)
        self._hooked[value].hooks[handle.id] = self.checked(hook, name)
        return handle

    def add_hooks_of_parameters(self, module: torch.nn.Module) -> None:
        """Take over the hooks that were registered before the recording."""
        for name, x in module.named_parameters():
            if x.requires_grad and x._post_accumulate_grad_hooks:
                raise Error(
                    f"The parameter '{name}' has a post-accumulate-grad hook, which cannot run: the device keeps the "
                    "gradients and does the update. Remove it. To change a gradient, use register_hook."
                )
            for hook in (x._backward_hooks or {}).values() if x.requires_grad else ():
                self.add_hook(x, hook, f"A hook of the parameter '{name}'")

    def checked(self, hook: Hook, name: str) -> Hook:
        """Return the hook, refusing it if it changes no gradient: all that it does is in Python, and would be lost."""

        def call(*args: Any) -> Any:
            given = [x for argument in args for x in as_tuple(argument) if isinstance(x, torch.Tensor)]
            memories = [self.recorder.alias(x).memory for x in given]
            writes = [memory.writes for memory in memories]
            result = hook(*args)
            replaced = as_tuple(args[min(1, len(args) - 1)])  # A module's hooks get the module first.
            is_same = result is None or (
                any(x is not None for x in replaced) and list(map(id, as_tuple(result))) == list(map(id, replaced))
            )
            if is_same and writes == [memory.writes for memory in memories]:
                raise Error(
                    f"{name} changes no gradient, and Python code cannot run at each step. Remove it. To read a "
                    "gradient, use Options.anchorTensor with 'Gradient___' before the tensor's name, or "
                    "poptorch.ipu_print_tensor."
                )
            return result

        return call

    def finish(self, loss: Tensor) -> None:
        """Record the gradients that `loss` needs. Call it while ops are being recorded."""
        for seen, caller in self.seen_nodes.items():
            if hooks_added_by(seen.register_hook) or hooks_added_by(seen.register_prehook):
                raise Error(f"A hook on the grad_fn that is read {caller} cannot run. Register it on the tensor.")
        for hooked in self._hooked.values():
            for value in dict.fromkeys(cast(list[Tensor], hooked.readings)):
                redirect([x for x in value.consumers if x is not hooked.node], value, hooked.node.outputs[0])
        reached = gradient_path(loss)
        rules = [rule for rule in reversed(self._rules) if not reached.isdisjoint(rule.node.outputs)]
        if not rules:
            return
        recorder, count, last_site = self.recorder, len(self._rules), self.recorder.placer.last_site
        recorder.placer.reopen()
        with recorder.subgraph("custom_gradients") as graph, torch.no_grad(), torch.autocast("cpu", enabled=False):
            backward = Backward(graph)
            for rule in rules:
                self._record(rule, backward, reached)
                if len(self._rules) > count:
                    raise Error(f"{rule.name} computes gradients itself. Write its formula out.")
                if any(not isinstance(memory.tensor, FakeTensor) for memory in recorder.outer_values[graph]):
                    raise Error(
                        f"{rule.name} writes to a buffer, a parameter or a constant, which only `forward` can do. "
                        "Move the write there, or write to a clone."
                    )
        self._save_for(graph, last_site)

    def _record(self, rule: _Rule, backward: Backward, reached: set[Tensor]) -> None:
        recorder, node = self.recorder, rule.node
        given = [backward.graph.add_input(f"{backward.graph.name}/given", y.type) for y in node.outputs]
        dys = [recorder.new_tensor(x, dtype) for x, dtype in zip(given, rule.dtypes)]
        gradients = rule.function([dy if y in reached else None for y, dy in zip(node.outputs, dys)])
        results: list[Any] = []
        for x, dx in zip(node.inputs[len(given) :], gradients):
            if dx is None:
                results.append(None)
                continue
            if not (isinstance(dx, torch.Tensor) and _broadcasts(x.shape, dx.shape)):
                raise Error(f"{rule.name} returned {dx!r} as the gradient of a tensor of shape {list(x.shape)}.")
            value = recorder.value(dx.sum_to_size(x.shape))
            with recorder.building("Gradient"):
                results.append(Identity()(value.astype(x.dtype)))  # So that a forward value is read, and saved.
        node.op = CustomGradient(len(given), tuple(given), tuple(results), backward)

    def _save_for(self, graph: Graph, last_site: Site) -> None:
        """Keep the forward values that the graph reads. Its own ops will run wherever autodiff copies them."""
        recorder = self.recorder
        for x in dict.fromkeys(x for node in graph.nodes for x in node.inputs if x.graph is not graph):
            with recorder.building("Saved", next(_sites_near(x, recorder.graph), last_site)):
                saved = cast(Tensor, SavedForBackward()(x))
            redirect([node for node in x.consumers if node.graph is graph], x, saved)
        for node in graph.nodes:
            node.site = replace(node.site, ipu=None, stage=None, phase=None)


def _sites_near(x: Tensor, graph: Graph) -> Iterator[Site]:
    """Yield where `x` is made or, if that has no place yet, where it is read."""
    if x.producer and x.producer.site.ipu is not None:
        yield x.producer.site
    for y in (y for node in x.consumers if node.graph is graph for y in node.outputs):
        yield from _sites_near(y, graph)


def _zeros_like(y: Any) -> torch.Tensor | None:
    return torch.zeros_like(y) if isinstance(y, torch.Tensor) else None


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1]))

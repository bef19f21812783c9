"""How a PopXL op is written: `apply`, `apply_in_place` or `apply_view`, on a rule of the simulator.

A rule is an `ipusim` op, or a function of Values that calls such ops. It gets the tensors in the order given. Those
given by keyword appear under that keyword in errors. If the rule refuses them, the graph is left as it was.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ipusim import graph as core
from ipusim.errors import popart_exception
from ipusim.op import Op, as_tuple
from ipusim.ops.shape import Assign, Identity
from ipusim.site import callers
from ipusim.types import Shape
from popart import bindings as _ir
from popxl import dtypes
from popxl.checks import check_in_graph, check_tensor_ipu_and_tile_set
from popxl.context import get_current_context
from popxl.errors import OpError
from popxl.tensor.base import Tensor
from popxl.tensor.creation import constant

Rule = Callable[..., Any]


def apply(rule: Rule, /, *args: Tensor, name: str | None = None, **tensors: Tensor) -> Any:
    """Return the rule's result as a new Tensor, or its several results as a tuple. `name` names them."""
    inputs = _checked(args, tensors)
    with adding_ops(name) as graph:
        result = rule(*inputs)
        # A rule may return one of its inputs. Copy that, so that a later write to the input leaves the result alone.
        outputs = [graph.add(Identity(), [y]).outputs[0] if y in inputs else y for y in as_tuple(result)]
    wrapped = tuple(map(Tensor, outputs))
    return wrapped if isinstance(result, tuple | list) else wrapped[0]


def apply_in_place(rule: Rule, /, *args: Tensor, name: str | None = None, **tensors: Tensor) -> Tensor:
    """Write the rule's result into the first tensor, and return an alias of that tensor."""
    inputs = _checked(args, tensors)
    with adding_ops(name) as graph:
        result = flattened_to(rule(*inputs), inputs[0].shape)
        return Tensor(graph.add(Assign(), [inputs[0], result], writes=0).outputs[0])


def apply_view(op: Op, /, *args: Tensor, name: str | None = None, **tensors: Tensor) -> Tensor:
    """Return a view that shares the tensors' storage. `op` needs a `write_back`."""
    inputs = _checked(args, tensors)
    with adding_ops(name) as graph:
        return Tensor(graph.add(op, inputs, view=True).outputs[0])


def flattened_to(x: Any, shape: Shape) -> Any:
    """Give the Value `x` this shape if it has as many elements, for arguments that upstream flattens."""
    return x.reshape(shape) if x.type.size == math.prod(shape) else x


def as_tensor(value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
    """Turn a number or an array into a constant of `dtype`. A Tensor stays as it is."""
    return value if isinstance(value, Tensor) else constant(value, dtype)


def operands(*values: Any) -> list[Tensor]:
    """Give the numbers and arrays among `values` the dtype of the first Tensor."""
    dtype = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    return [as_tensor(value, dtype) for value in values]


@contextmanager
def adding_ops(name: str | None = None) -> Iterator[core.Graph]:
    """Add the ops that the block calls to the current graph, with the context's placement, names, order and hooks."""
    context = get_current_context()
    graph = context.graph
    nodes = graph._core.nodes
    before = len(nodes)

    def newest_first() -> list[core.Node]:
        return list(itertools.islice(reversed(nodes), len(nodes) - before))

    function = _public_function()
    try:
        with graph._core.building(context._get_op_settings(function)):
            yield graph._core
    except BaseException as error:
        for node in newest_first():
            graph._core.remove(node)
        if type(error) is popart_exception:
            raise OpError(*error.args) from None
        raise
    added = newest_first()[::-1]
    for node in added:
        stem = name if name and node is added[-1] else f"{function.rstrip('_') or 'op'}_out"
        for tensor in node.outputs:
            graph._core.rename(tensor, graph._create_tensor_id(stem))
    if added:
        added[-1].notes["function"] = function
    for node in added:
        context._op_created(_ir.Op(node))


def _public_function() -> str:
    """The name of the `popxl.ops` function that the user's call went through."""
    ours = itertools.takewhile(lambda caller: caller[0].partition(".")[0] in ("popxl", "contextlib"), callers())
    names = [frame.f_code.co_name for module, frame in ours if module.startswith("popxl.ops.")]
    return names[-1] if names else ""


def _checked(args: tuple[Tensor, ...], tensors: dict[str, Tensor]) -> list[core.Tensor]:
    check_in_graph(get_current_context().graph, *args, **tensors)
    check_tensor_ipu_and_tile_set(*args, **tensors)
    return [tensor._core for tensor in (*args, *tensors.values())]

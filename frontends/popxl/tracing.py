"""Turning a Python function into a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from popxl.checks import check_in_graph
from popxl.graph import Graph
from popxl.tensor import Tensor, TensorByRef, TensorSpec, graph_input

_SYMBOLIC = (Tensor, TensorSpec)


def trace(graph: Graph, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call `fn` in `graph`, with an input in place of each tensor or spec. What it returns becomes the outputs."""
    signature = inspect.signature(fn)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"The arguments do not match the signature of {graph.name}{signature}: {error}.") from None
    with graph:
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            by_ref = _is_by_ref(parameter.annotation)
            if parameter.kind is parameter.VAR_KEYWORD:
                bound.arguments[name] = {key: _with_inputs(item, key, by_ref) for key, item in value.items()}
            else:
                bound.arguments[name] = _with_inputs(value, name, by_ref)
        result = fn(*bound.args, **bound.kwargs)
    outputs = _outputs(result, graph)
    check_in_graph(graph, **{f"returned at position {index}": output for index, output in enumerate(outputs)})
    graph._core.outputs += [output._core for output in outputs]


def _is_by_ref(annotation: Any) -> bool:
    # By its text, which also covers `List[TensorByRef]` and annotations that were never evaluated.
    return TensorByRef.__name__ in str(annotation)


def _with_inputs(value: Any, name: str, by_ref: bool) -> Any:
    if isinstance(value, _SYMBOLIC):
        return graph_input(value.shape, value.dtype, name, by_ref, value.meta_shape)
    if not isinstance(value, list | tuple) or not any(isinstance(item, _SYMBOLIC) for item in value):
        return value
    if not all(isinstance(item, _SYMBOLIC) for item in value):
        kinds = ", ".join(type(item).__name__ for item in value)
        raise TypeError(f"Argument '{name}' mixes tensors with other values ({kinds}). Pass them separately.")
    inputs = [_with_inputs(item, f"{name}_{index}", by_ref) for index, item in enumerate(value)]
    return getattr(value, "_make", type(value))(inputs)


def _outputs(result: Any, graph: Graph) -> list[Tensor]:
    if result is None:
        return []
    outputs = list(result) if getattr(result, "__iter__", None) else [result]
    if not all(isinstance(output, Tensor) for output in outputs):
        raise ValueError(f"{graph.name} must return None, a Tensor or an iterable of Tensors, but returned {result!r}.")
    return outputs

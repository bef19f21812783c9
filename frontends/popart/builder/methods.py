"""Op methods as data: their parameters, and how each argument is checked and becomes an attribute."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from popart.builder.debug import DebugContext, as_context
from poprep.onnx.registry import ONNX
from poprep.onnx.tensors import from_array

if TYPE_CHECKING:
    from popart.builder.builder import Builder

REQUIRED = inspect.Parameter.empty

Kind = Callable[[Any], Any]
"""Returns an argument in the form that the node stores, or raises TypeError."""


def integer(value: Any) -> int:
    """Accept an integer of Python or NumPy, or an enum's member."""
    if isinstance(value, Enum):
        return value.value
    return int(value) if isinstance(value, np.bool_) else int(operator.index(value))


def real(value: Any) -> float:
    """Accept a number, or an array of one element."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{value!r} is not a number")
    return float(np.asarray(value).item())


def string(value: Any) -> str:
    """Accept only a string."""
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value


def tensor(value: Any) -> onnx.TensorProto:
    """Accept anything that NumPy can make an array of."""
    return from_array(np.asarray(value))


def graph(value: Any) -> onnx.GraphProto:
    """Accept a subgraph's Builder."""
    if not hasattr(value, "_as_subgraph"):
        raise TypeError(f"{value!r} is not a Builder from createSubgraphBuilder()")
    return value._as_subgraph()


@dataclass(frozen=True)
class ListOf:
    """Accepts any iterable but a string, and converts each item with `kind`."""

    kind: Kind

    def __call__(self, values: Any) -> list[Any]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{values!r} is not a list")
        return [self.kind(value) for value in values]


integers, reals, strings = ListOf(integer), ListOf(real), ListOf(string)


@dataclass(frozen=True)
class Parameter:
    """How one argument of an op method is converted, and its default."""

    kind: Kind
    default: Any = REQUIRED


INPUTS = {"args": Parameter(strings)}
OUTPUT_COUNT = {"num_outputs": Parameter(integer)}
CONTEXT = Parameter(as_context, "")


@dataclass
class Request:
    """A node that is about to be added."""

    op_type: str
    domain: str
    inputs: list[Any]
    output_count: int
    attributes: dict[str, Any]
    context: DebugContext


@dataclass(frozen=True)
class Method:
    """The description of one op method, such as `aiOnnx.conv`."""

    op_type: str
    parameters: Mapping[str, Parameter]
    """`args` and `num_outputs` shape the node, CONTEXT names it, and the others are its attributes."""
    output_count: int = 1
    returns_list: bool = False
    prepare: Callable[[Builder, Request], None] | None = None
    """Checks or adjusts the request."""

    def bound(self, name: str, domain: str, builder: Builder) -> Callable[..., Any]:
        """Return the function that adds this op to `builder`, with a signature for `help()`."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(_spelling(key), kind, default=p.default) for key, p in self.parameters.items()]
        )

        def method(*args: Any, **keywords: Any) -> str | list[str] | None:
            try:
                given = signature.bind(*args, **{_spelling(key): value for key, value in keywords.items()}).arguments
                request = self._request(domain, given)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"{name}(): incompatible function arguments. The following argument types are supported:\n"
                    f"    {name}{signature}\nBut {error}."
                ) from None
            if self.prepare:
                self.prepare(builder, request)
            outputs = builder._add_node(request)
            return outputs if self.returns_list else next(iter(outputs), None)

        method.__name__, method.__doc__ = name, f"Add a node of type {domain}.{self.op_type}."
        method.__signature__ = signature  # type: ignore[attr-defined]
        return method

    def _request(self, domain: str, given: Mapping[str, Any]) -> Request:
        values = {}
        for key, parameter in self.parameters.items():
            value = given.get(_spelling(key), parameter.default)
            if parameter is CONTEXT:
                context = as_context(value)
            elif value is not None or parameter.default is not None:
                value = parameter.kind(value)
                # An ONNX attribute at its default is left out: the signature shows that default rounded, and
                # `addNodeAttribute` refuses a name that the node already has.
                if value != parameter.default or (domain != ONNX and value not in ([], "")):
                    values[key] = value
        inputs, count = values.pop("args", []), values.pop("num_outputs", self.output_count)
        return Request(self.op_type, domain, inputs, count, values, context)


class Opset:
    """The ops of one version of a domain, as methods that add nodes to a Builder."""

    version: int
    _domain: str

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    @classmethod
    def _methods(cls) -> Mapping[str, Method]:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self._methods():
            raise AttributeError(f"Opset {self.version} of {self._domain} has no op '{name}'.", name=name, obj=self)
        method = vars(self)[name] = self._methods()[name].bound(name, self._domain, self._builder)
        return method

    def __dir__(self) -> list[str]:
        return ["version", *self._methods()]


def _spelling(name: str) -> str:
    return "lambda_" if name == "lambda" else name

"""Ops that users define in Python, where upstream loads C++."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from types import CodeType, FunctionType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from ipusim.errors import popart_exception
from ipusim.op import OPS, Composite, Op, as_tuple
from ipusim.types import TensorType, carrier, check, is_float
from ipusim.value import Value, zeros_like
from poprep.addons import cpp_modules
from poprep_collectives import Grouping, Operator

DOCS = "help(poprep.CustomOp)"
ADDERS: dict[type, Callable[..., tuple[Any, ...]]] = {Value: lambda op, inputs: op.apply(*inputs)}
"""For each class of tensor, how to apply an op to such inputs. PopXL adds its own."""
_PLAIN = (type(None), bool, int, float, str, np.dtype, Grouping, Operator)
_KINDS = {"b": "b", "i": "biu", "u": "biu"}
"""The kinds of array that an output of each kind takes without losing anything but precision."""
_REPLACED: WeakKeyDictionary[type, int] = WeakKeyDictionary()
"""A number for each class whose name a later class has taken, as when a function makes several."""
_NUMBERS = itertools.count(1)


class CustomOp(Composite, abstract=True):
    """An op written in Python with NumPy, in place of one in C++.

    Declare its attributes as dataclass fields. Define `forward`, `backward` to train through it, and `infer` unless
    it has one output with the type of its first input::

        class LeakyRelu(poprep.CustomOp):
            alpha: float = 0.01

            def forward(self, x):
                return np.where(x > 0, x, self.alpha * x)

            def backward(self, dy, x, y):
                return np.where(x > 0, dy, self.alpha * dy)

    Once the class is defined, it serves in three ways:

    - In PopXL, call an instance on tensors: `LeakyRelu(0.1)(x)`.
    - In a PopART or ONNX model, it runs the nodes whose op type is `LeakyRelu`.
    - In an application's cppimport module, it stands for the class `LeakyRelu` or `LeakyReluOp`. See `bind_to`.

    The methods must depend only on their arguments and the attributes, because equal calls may be made only once.
    """

    namespace: ClassVar[str] = "custom"
    """Keeps these ops apart from built-in ops of the same name."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        super().__init_subclass__(abstract=True)
        # The executable cache and the engine tell ops apart by their text, so no field may be left out of it.
        cls.__repr__ = _full_text  # type: ignore[method-assign, assignment]
        if abstract:
            return
        name = f"{cls.namespace}.{cls.__name__}"
        if name in OPS:
            _REPLACED[OPS[name]] = next(_NUMBERS)
        if (earlier := OPS.get(name, cls).__module__) != cls.__module__:
            warnings.warn(
                f"The custom op {cls.__name__} of {cls.__module__} replaces that of {earlier} in ONNX models and saved "
                "executables. Rename one of them.",
                stacklevel=2,
            )
        OPS[name] = cls

    @classmethod
    def bind_to(cls, target: str) -> None:
        """Stand in for a class of a module that an application builds from C++, such as `"my_binding.MyOp"`.

        The module may be named with or without its packages. It then imports without being compiled, and the class's
        `createOpInGraph` or `create_op_in_graph` adds this op. The attributes given there fill the fields, in order
        or by name. Call this before the application builds its graphs.
        """
        cpp_modules.bind(cls, target)

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, self._plain(field.name, getattr(self, field.name)))

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """Given the inputs' types, return that of each output. By default there is one output, like the first input."""
        check(inputs, f"{self._label} was given no inputs, so it needs an `infer` method to give its output's type.")
        return inputs[0]

    def forward(self, *inputs: Any, **_: Any) -> Any:
        """Given one replica's inputs as read-only arrays, return an array for each output."""
        raise NotImplementedError

    def backward(self, *arguments: Any, **_: Any) -> Any:
        """Given the arrays `(dy, *inputs, *outputs)`, return the gradient of each input, or None for zeros."""
        raise NotImplementedError

    def expand(self, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        """Given the inputs as symbolic values, build the outputs from other ops. By default this runs `forward`."""
        return CustomKernel(self, self.output_types([x.type for x in inputs])).apply(*inputs)

    def grad(self, *arguments: Any, **_: Any) -> Value | Sequence[Value | None] | None:
        """Like `backward`, but build the gradients from symbolic values. By default this runs `backward`."""
        check(
            self._defines("backward"),
            f"{self._label} has no gradient. Give it a `backward` method, or set `differentiable = False`: see {DOCS}.",
        )
        dys, values = as_tuple(arguments[0]), arguments[1:]
        inputs, outputs = values[: -len(dys)], values[-len(dys) :]
        self._check_arity("backward", 1 + len(values), "`dy`, the inputs and the outputs")
        kernel = CustomKernel(self, tuple(x.type for x in inputs), gradients=len(dys))
        return kernel.apply(*(dy or zeros_like(y) for dy, y in zip(dys, outputs)), *values)

    @property
    def name(self) -> str:
        """The name under which an executable stores the op."""
        return f"{self.namespace}.{self._label}"

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """Return what `infer` gives, after checking that the methods fit these inputs."""
        has_kernel = self._defines("forward") or self._defines("expand")
        check(has_kernel, f"{self._label} needs a `forward` method: see {DOCS}.")
        for method in ("forward", "expand", "infer"):
            self._check_arity(method, len(inputs), "the inputs")
        types = as_tuple(inferred := self.infer(*inputs))
        if not types or not all(isinstance(type, TensorType) for type in types):
            raise popart_exception(
                f"{self._label}.infer returned {inferred!r}. Return a poprep.TensorType(shape, dtype) for each output."
            )
        return types

    def __call__(self, *inputs: Any) -> Any:
        """Add the op to the present graph, and return its output, or a tuple of several."""
        adders = (add for kind, add in ADDERS.items() if any(isinstance(x, kind) for x in inputs))
        if not (add := next(adders, None)):
            raise TypeError(
                f"{self._label} takes PopXL tensors, but got {[type(x).__name__ for x in inputs]}. Use "
                "popxl.constant for an array, `forward` to compute at once, and builder.customOp in PopART."
            )
        outputs = add(self, inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def _label(self) -> str:
        return type(self).__name__

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(CustomOp, method)

    def _check_arity(self, method: str, count: int, what: str) -> None:
        signature = inspect.signature(getattr(self, method))
        try:
            signature.bind(*range(count))
        except TypeError:
            raise popart_exception(
                f"{self._label}.{method}({', '.join(signature.parameters)}) cannot take {what}, which are {count}."
            ) from None

    def _plain(self, name: str, value: Any) -> Any:
        """Ops are compared, hashed and saved by their attributes."""
        if isinstance(value, list | tuple):
            return tuple(self._plain(name, item) for item in value)
        if isinstance(value, type) and issubclass(value, np.generic):
            return np.dtype(value)
        if isinstance(value, np.generic):
            return value.item()
        check(
            isinstance(value, _PLAIN),
            f"The attribute '{name}' of {self._label} is of type {type(value).__name__}. Attributes are numbers, "
            "strings, NumPy dtypes, None and lists of those. Pass an array as an input.",
        )
        return value


class CustomKernel(Op):
    """Runs `op.forward` on each replica's arrays, and holds the results to `types`.

    If its first inputs are the `gradients` of the op's outputs, it runs `op.backward` instead.
    """

    op: CustomOp
    types: tuple[TensorType, ...]
    gradients: int = 0

    def __repr__(self) -> str:
        """The engine merges kernels whose text is equal, so an op with state outside its fields equals no other."""
        has_more = len(vars(self.op)) > len(fields(self.op))
        return f"CustomKernel({self.op!r}{f' at {id(self.op):#x}' * has_more}, {self.types}, {self.gradients})"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        rows = max(map(len, inputs), default=1)
        outputs = [np.empty((rows, *type.shape), carrier(type.dtype)) for type in self.types]
        for row in range(rows):
            for output, result in zip(outputs, self._results([_read_only(x[row % len(x), ...]) for x in inputs])):
                output[row] = result
        return outputs

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return super().flops(inputs, outputs) if self.gradients else self.op.flops(inputs, outputs)

    def _results(self, arrays: list[np.ndarray]) -> Iterator[np.ndarray | int]:
        if count := self.gradients:
            method, noun = f"{self.op._label}.backward", "input"
            results = as_tuple(self.op.backward(arrays[0] if count == 1 else tuple(arrays[:count]), *arrays[count:]))
        else:
            method, noun = f"{self.op._label}.forward", "output"
            results = as_tuple(self.op.forward(*arrays))
        wanted = len(self.types)
        check(len(results) == wanted, f"{method} returned {len(results)} values. Return one for each {noun}: {wanted}.")
        check(any(result is not None for result in results), f"{method} returned None. Does it lack a `return`?")
        for index, (result, type) in enumerate(zip(results, self.types)):
            if count and (result is None or not is_float(type.dtype)):
                yield 0
                continue
            array = np.asarray(result)
            if array.shape != type.shape or array.dtype.kind not in _KINDS.get(type.dtype.kind, "biuf"):
                made = "None" if result is None else TensorType(array.shape, array.dtype)
                remedy = "A gradient has its input's shape." if count else "Correct either `forward` or `infer`."
                raise popart_exception(f"{method} returned {made} for {noun} {index}, which is {type}. {remedy}")
            yield array


def user_ops() -> dict[str, type[CustomOp]]:
    """The custom ops that the program has defined, by class name."""
    return {op.__name__: op for op in OPS.values() if issubclass(op, CustomOp) and op.namespace == CustomOp.namespace}


def definitions_digest() -> str:
    """Changes with the methods and defaults of any custom op, so that a cached executable is not used after an edit."""
    parts = [
        (name, key, _stable(value))
        for name, op in sorted(user_ops().items())
        for base in op.__mro__
        if base not in CustomOp.__mro__
        for key, value in vars(base).items()
        if not key.startswith("__")
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""


def _full_text(op: CustomOp) -> str:
    number = f"#{_REPLACED[type(op)]}" if type(op) in _REPLACED else ""
    attributes = ", ".join(f"{field.name}={getattr(op, field.name)!r}" for field in fields(op))
    return f"{type(op).__qualname__}{number}({attributes})"


def _stable(value: Any) -> Any:
    """A form whose text is the same in every process: it has no addresses, file names or line numbers."""
    if isinstance(value, FunctionType) and (numbers := _captured_numbers(value)):
        return _stable(value.__code__), numbers
    value = getattr(value, "__code__", value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _stable(value.co_consts)
    if isinstance(value, tuple):
        return tuple(map(_stable, value))
    return value if isinstance(value, _PLAIN) else type(value).__name__


def _captured_numbers(function: FunctionType) -> list[Any]:
    """The plain values among a method's defaults and the variables that it takes from an enclosing function."""
    values = [*(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [value for value in values if value is not None and isinstance(value, _PLAIN)]


def _read_only(x: np.ndarray) -> np.ndarray:
    x.flags.writeable = False
    return x

"""Turning each ATen op that `forward` runs into Graph ops.

An op on constants simply runs. For any other, PyTorch works out the results' shapes and types on fake tensors, and the
values come from our converter, or else from PyTorch's own decomposition of the op into simpler ones.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from ipusim.graph import Tensor
from ipusim.op import as_tuple
from ipusim.ops.gather import Gather
from ipusim.ops.shape import Identity, broadcast_to
from ipusim.value import Value, constant, full
from poptorch._aten import Call, Unsupported, complex_numbers, converter_for, decomposition_for, for_each
from poptorch._recording.drift import rows_of_all_copies
from poptorch._recording.memory import Alias
from poptorch._recording.recorder import Recorder
from poptorch._recording.shapes import Shapes
from poptorch._tensors import is_supported, type_of
from poptorch._torch_internals import (
    DispatchMode,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    is_composite,
    returns_view,
    without_overrides,
    written_arguments,
)
from poptorch._trees import flat_tensors, map_flat

aten = torch.ops.aten

_SHAPE_ONLY = set(
    str.split("empty_like full_like ones_like zeros_like new_empty new_empty_strided new_full new_ones new_zeros")
)
"""These take nothing but a shape and a type from their argument, so their results are constants."""
_QUERIES = set(str.split("device layout dim size stride numel is_contiguous is_same_size sym_size sym_numel"))
_ASSERTIONS = {"_assert_async", "_assert_tensor_metadata", "_assert_scalar"}
_WIDEST_TYPE = set(str.split("addbmm addmm addmv baddbmm bmm dot mm mv"))
_INPUT_S_TYPE = {"convolution", "native_layer_norm", "native_group_norm", "_prelu_kernel"}
"""A CPU needs one type for the operands of these. An IPU takes the widest, or that of the first."""

_DEEPEST = 8
"""A decomposition may call its own op, once for each axis. One that goes on has met a primitive that leads back."""

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]


class Dispatcher(DispatchMode):
    """While it is active, ATen ops are recorded."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self._decomposing: list[Any] = []
        self._shapes = Shapes(recorder.fake_mode)

    def __torch_dispatch__(self, op: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        with without_overrides():
            if name in _QUERIES or op.namespace == "profiler":
                return op(*args, **kwargs)
            if name in _ASSERTIONS:
                return None
            if name in _SHAPE_ONLY:
                like = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype)
                return self._run(op, (like, *args[1:]), kwargs, [])
            if is_composite(op) and not converter_for(op):
                with self:
                    return op.decompose(*args, **kwargs)
            if name.startswith("_foreach_"):
                with self:
                    return for_each(op, *args, **kwargs)
            if (result := complex_numbers.record(self, op, args, kwargs)) is not NotImplemented:
                return result
            if torch.Tag.inplace_view in op.tags:
                return self._reshape_in_place(op, args, kwargs)
            if returns_view(op) and name != "lift_fresh":
                return self._view(op, args, kwargs)
            given = [args[index] if index < len(args) else kwargs[key] for index, key in written_arguments(op)]
            targets = list(flat_tensors(given))
            generator = kwargs.get("generator")
            if generator is not None and self.recorder.generators.is_fixed(generator):
                return self._draw_fixed(op, args, kwargs, targets)
            if torch.Tag.nondeterministic_seeded not in op.tags and self._is_constant((args, kwargs), targets):
                return self._run(op, args, kwargs, targets)
            return self._record(op, self._prepared(name, args), kwargs, targets)

    def _is_constant(self, arguments: Any, targets: Sequence[torch.Tensor]) -> bool:
        recorder = self.recorder
        are_local = (recorder.alias(x).memory.graph is recorder.graph for x in targets)  # A loop's body runs often.
        return all(map(recorder.is_constant, flat_tensors(arguments))) and all(are_local)

    def _draw_fixed(self, op: Any, args: Arguments, kwargs: Keywords, targets: Sequence[torch.Tensor]) -> Any:
        if takes_shape := op.overloadpacket.__name__.endswith("_like"):
            args = (torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype), *args[1:])
        if not self._is_constant((args[takes_shape:], kwargs), targets):
            raise self.recorder.error(
                f"{op} draws from a generator that `forward` seeds, for values that only the device has. Draw with "
                "torch.rand(shape, generator=...) and compute from that, or leave the generator out."
            )
        return self.recorder.generators.draw(kwargs["generator"], lambda: self._run(op, args, kwargs, targets))

    def _run(self, op: Any, args: Arguments, kwargs: Keywords, targets: Sequence[torch.Tensor]) -> Any:
        result = op(*args, **kwargs)
        for target in targets:
            self.recorder.alias(target).memory.writes += 1
        for tensor in () if targets else flat_tensors(result):
            if "empty" in op.__name__:  # Whatever the memory held would differ between ranks.
                tensor.untyped_storage().fill_(0)
            self.recorder.bind(tensor, None)
        return result

    def _prepared(self, name: str, args: Arguments) -> Arguments:
        """Return arguments that PyTorch's shape rules accept."""
        if name in _WIDEST_TYPE or name in _INPUT_S_TYPE:
            dtypes = [x.dtype for x in flat_tensors(args)]
            dtype = dtypes[0] if name in _INPUT_S_TYPE else functools.reduce(torch.promote_types, dtypes)
            with self:
                return map_flat(args, lambda x: x if x.dtype == dtype else aten._to_copy(x, dtype=dtype))
        if name == "embedding_renorm_":
            with self:
                return (args[0], rows_of_all_copies(self.recorder, *args[:2]), *args[2:])
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            return (args[0], [part for x in args[1] for part in self._without_known_mask(x)], *args[2:])
        return args

    def _without_known_mask(self, index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0
        return (
            index.nonzero(as_tuple=True)
            if index is not None and is_mask and self.recorder.is_constant(index)
            else [index]
        )

    def _record(self, op: Any, args: Arguments, kwargs: Keywords, targets: Sequence[torch.Tensor]) -> Any:
        recorder, converter = self.recorder, converter_for(op)
        if torch.Tag.data_dependent_output in op.tags:
            return op(*map_flat(args, recorder.known), **kwargs)
        start = next(recorder.ir.serials)
        try:
            result = self._shapes.result(op, args, kwargs, targets)
        except DynamicOutputShapeException:
            self._note_unsupported(op, "whose shape depends on the data,")
            raise
        except UnsupportedOperatorException:
            self._note_unsupported(op, "")
            raise
        outputs = list(targets or flat_tensors(result))
        try:
            if unknown := [x.dtype for x in flat_tensors((args, outputs)) if not is_supported(x.dtype)]:
                raise Unsupported(f"on {unknown[0]}")
            parts = None if converter else self._decomposed(op, args, kwargs, bool(targets))
            with recorder.building(_op_type(op)):
                if converter:
                    call = Call(recorder, op, args, outputs)
                    values = as_tuple(
                        converter(call, *map_flat(args, recorder.read), **map_flat(kwargs, recorder.read))
                    )
                else:
                    values = tuple(map(recorder.read, flat_tensors(parts)))
                self._store(outputs, [y and self._distinct(y, start) for y in values], bool(targets))
        except Unsupported as reason:
            if self._decomposing:
                raise
            self._note_unsupported(op, str(reason))
            with recorder.building(_op_type(op)):  # Go on, to find the other unsupported ops too.
                for tensor in () if targets else outputs:
                    recorder.bind(tensor, full(tensor.shape, type_of(tensor.real).dtype, 0))
        if targets and result is not None:
            return targets[0] if isinstance(result, torch.Tensor) else tuple(targets)
        return result

    def _note_unsupported(self, op: Any, reason: str) -> None:
        self.recorder.unsupported[" ".join(filter(None, [str(op), reason, self.recorder.describe_caller()]))] = None

    def _distinct(self, value: Value, start: int) -> Value:
        """A hook changes the gradient of one tensor, so a result may not be a value that is older than `start`."""
        producer = cast(Tensor, value).producer
        return Identity()(value) if self.recorder.training and not (producer and producer.serial > start) else value

    def _store(self, outputs: Sequence[torch.Tensor], values: Sequence[Value | None], in_place: bool) -> None:
        recorder = self.recorder
        for index, tensor in enumerate(outputs):
            value = _fitted(values[index] if index < len(values) else None, tensor)
            if in_place:
                recorder.write(tensor, value)
            else:
                recorder.bind(tensor, recorder.detached(value) if recorder.stops_gradients else value)

    def _decomposed(self, op: Any, args: Arguments, kwargs: Keywords, in_place: bool) -> Any:
        """Return tensors that hold the op's results, computed by other ops."""
        function = _out_of_place(op) if in_place else decomposition_for(op)
        if function is None or self._decomposing.count(op) > _DEEPEST:
            raise Unsupported
        written = {key for _, key in written_arguments(op)}
        self._decomposing.append(op)
        try:
            with self:
                result = function(*args, **{key: x for key, x in kwargs.items() if key not in written})
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported
        return result

    def _view(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Views cost nothing until they are read, so only the way to compute them is noted."""
        recorder, name = self.recorder, op.overloadpacket.__name__
        parent, result = recorder.alias(args[0]), self._shapes.view(op, args, kwargs)
        outputs, memory, converter = list(flat_tensors(result)), parent.memory, converter_for(op)
        if any(y.dtype != args[0].dtype for y in outputs):
            if memory.value is None:
                return result
            raise recorder.error(f"{op} reinterprets {args[0].dtype} as another type, which a device cannot do.")
        if converter is None:
            whole = parent.root if name == "as_strided" else parent  # Only this view can reach beyond its argument.
            for y in outputs:
                recorder.add(
                    Alias(y, memory, whole, functools.partial(_strided, _geometry(whole.tensor), _geometry(y)))
                )
        else:
            call, shapes = Call(recorder, op, args, outputs), [tuple(y.shape) for y in outputs]

            def views(x: Value) -> list[Value]:
                start, values = next(recorder.ir.serials), as_tuple(converter(call, x, *args[1:], **kwargs))
                return [self._distinct(y.reshape(shape), start) for y, shape in zip(values, shapes)]

            together = Alias(args[0], memory, parent, views)
            for index, y in enumerate(outputs):
                recorder.add(Alias(y, memory, together, operator.itemgetter(index)))
        for y in outputs if name == "detach" or recorder.stops_gradients else ():
            recorder.detach(y)
        return result

    def _reshape_in_place(self, op: Any, args: Arguments, kwargs: Keywords) -> torch.Tensor:
        """After `x.unsqueeze_(0)` and the like, the tensor is a view of what it was."""
        tensor, function = args[0], _out_of_place(op)
        if function is None or op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            if not self.recorder.is_constant(tensor):
                raise self.recorder.error(f"{op} would change a tensor's memory, which is fixed on a device.")
            return self.recorder.bind(op(*args, **kwargs), None).tensor
        old = self.recorder.alias(tensor)
        old.tensor = aten.alias(tensor)
        if old.memory.tensor is tensor:
            old.memory.tensor = old.tensor
        self.recorder.add(old)
        with self:
            new = self.recorder.alias(function(old.tensor, *args[1:], **kwargs))
        new.tensor = op(*args, **kwargs)
        return self.recorder.add(new).tensor


def _fitted(value: Value | None, tensor: torch.Tensor) -> Value:
    """Give a converter's result the type and shape that PyTorch's has. One that only `backward` reads is zero."""
    type = type_of(tensor)
    if value is None:
        return full(type.shape, type.dtype, 0)
    value = value.astype(type.dtype)
    return value.reshape(type.shape) if value.type.size == type.size else broadcast_to(value, type.shape)


def _geometry(x: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(x.shape), tuple(x.stride()), int(x.storage_offset())


def _strided(whole: Any, part: Any, x: Value) -> Value:
    """Any view at all, from its strides: number the elements of the whole, and see which ones the part shows."""
    shape, strides, offset = whole
    count = math.prod(shape)
    numbers = torch.zeros(offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides)), dtype=torch.int32)
    places = torch.arange(len(numbers)).as_strided(*whole)
    numbers[places] = torch.arange(count, dtype=torch.int32).reshape(shape)
    return Gather(0)(x.reshape((count,)), constant(numbers.as_strided(*part).contiguous().numpy()))


@functools.cache
def _out_of_place(op: Any) -> Callable[..., Any] | None:
    """Return the op that gives as its result what `op` writes in place, or to its `out` argument."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    is_itself = packet is op.overloadpacket and not any(x.is_out for x in op._schema.arguments)
    return None if is_itself else packet


@functools.cache
def _op_type(op: Any) -> str:
    return op.overloadpacket.__name__.title().replace("_", "")

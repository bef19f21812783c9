"""A Program as JSON, without pickle: a table of objects, each made of a known class from its fields.

An object may refer only to those before it. Equal values share a row, so sites and types are stored once.
"""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np

import ipusim.ops
from ipusim.errors import popart_exception
from ipusim.op import OPS, Op
from ipusim.program import Entry, Execution, Instruction, Program, Region, Slot
from ipusim.site import Site
from ipusim.state import Numerics, RemoteBuffer, Stream, Variable
from ipusim.types import TensorType
from poprep.compiler.custom import DOCS, CustomOp
from poprep.files.dtypes import dtype_name, named_dtype
from poprep.files.values import Decoder, Encoder
from poprep_collectives import Grouping, Operator

RENAMED: dict[str, str] = {}
"""Names in released files, and what they are now: `"op:Old": "op:New"`, or for a field `"op:Old.old": "new"`."""

_OP_PREFIX = "op:"
_UNIQUE = (Slot, Instruction, Region)  # The engine tells these apart by identity.
_RECORDS = (Program, Entry, Execution, Numerics, Variable, Stream, RemoteBuffer, Site, TensorType, Grouping, *_UNIQUE)
_NAMED_TUPLES = [
    kind
    for module in pkgutil.iter_modules(ipusim.ops.__path__)
    for kind in vars(getattr(ipusim.ops, module.name)).values()
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
]
"""Those that ops have as attributes."""
_CLASSES: dict[str, type] = {kind.__name__: kind for kind in (*_RECORDS, *_NAMED_TUPLES)}
_ARGUMENTS: dict[type, tuple[str, ...]] = {Slot: ("type", "name", "aliases"), Grouping: ("assignment",)}
"""For the classes that are neither dataclasses nor named tuples."""


def encode(value: Any, group: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return JSON for a Program or parts of one, and its arrays by the paths of datasets in `group`."""
    encoder = _ObjectEncoder(group)
    root = encoder.encode(value)
    return {"objects": encoder.objects, "root": root}, encoder.arrays


def decode(encoded: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Return what `encode` was given. `read` returns the array of a dataset."""
    objects: list[Any] = []
    decoder = Decoder(read)
    decoder.tags |= {"$object": objects.__getitem__, "$dtype": named_dtype, "$operator": Operator}
    for name, arguments in encoded["objects"]:
        kind, keys = resolve(name, arguments)
        objects.append(kind(**dict(zip(keys, map(decoder.decode, arguments.values())))))
    return decoder.decode(encoded["root"])


def resolve(name: str, keys: Iterable[str]) -> tuple[type, list[str]]:
    """Return the class that a file calls `name`, and the present names of its fields `keys`."""
    return _class_named(RENAMED.get(name, name)), [RENAMED.get(f"{name}.{key}", key) for key in keys]


class _ObjectEncoder(Encoder):
    def __init__(self, group: str) -> None:
        super().__init__(group)
        self.objects: list[list[Any]] = []
        self._by_identity: dict[int, int] = {}
        self._by_text: dict[str, int] = {}  # Equality would confuse 0.0 with -0.0, and 1 with True.

    def encode(self, value: Any) -> Any:
        is_named = isinstance(value, tuple) and type(value) is not tuple
        return self.encode_other(value) if is_named else super().encode(value)

    def encode_other(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return {"$dtype": dtype_name(value)}
        if isinstance(value, Operator):
            return {"$operator": value.value}
        if id(value) not in self._by_identity:
            self._by_identity[id(value)] = self._add(value)
        return {"$object": self._by_identity[id(value)]}

    def _add(self, value: Any) -> int:
        kind = type(value)
        is_op = isinstance(value, Op)
        name = _OP_PREFIX + value.name if is_op else kind.__name__
        if (OPS.get(value.name) if is_op else _CLASSES.get(name)) is not kind:
            raise popart_exception(
                f"Cannot store a {kind.__module__}.{kind.__qualname__} in an executable. An op's class name must be "
                "unique, and its attributes numbers, text, dtypes, or tuples of those."
            )
        keys = _ARGUMENTS.get(kind) or getattr(kind, "_fields", None) or [x.name for x in fields(value) if x.init]
        row = [name, {key: self.encode(getattr(value, key)) for key in keys}]
        count = len(self.objects)
        number = count if kind in _UNIQUE else self._by_text.setdefault(json.dumps(row), count)
        if number == count:
            self.objects.append(row)
        return number


def find_op(name: str) -> type[Op]:
    """The class of any op, built in or custom, by the name that a file holds."""
    namespace, _, label = name.rpartition(".")
    if namespace == "addons":
        import poprep.addons.ops  # noqa: F401
    if name not in OPS:
        own = namespace == CustomOp.namespace
        remedy = f"Import the module that defines it first: see {DOCS}." if own else "It is from another poprep."
        raise popart_exception(f"The {'custom ' * own}op {label} is not defined. {remedy}")
    return OPS[name]


def _class_named(name: str) -> type:
    if name.startswith(_OP_PREFIX):
        return find_op(name.removeprefix(_OP_PREFIX))
    if name not in _CLASSES:
        raise popart_exception(f"The program uses the unknown class '{name}'. Upgrade poprep, or compile it again.")
    return _CLASSES[name]

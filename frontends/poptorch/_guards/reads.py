"""The Python state that one run of `forward` reads and writes.

While a model is recorded, its modules and every object that is reached from them report which attributes are read. For
a function of the user's, the globals and closure variables that its code names count as read. What `forward` writes is
taken back afterwards, and done again after each call, with the device's values for its tensors.
"""

from __future__ import annotations

import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ipusim.site import OUR_PACKAGES, is_installed
from poptorch._guards.values import MUTABLE, PLAIN, Names, Same, fingerprint
from poptorch._torch_internals import replaced, unrecorded
from poptorch._trees import flat_tensors

MISSING: Any = Ellipsis
"""The value of an attribute that is not there."""

_TABLES = ("_parameters", "_buffers", "_modules")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(frozen=True, eq=False)
class Place:
    """An attribute of an object, an item of a dict of globals, or a closure's cell."""

    owner: Any
    name: str
    label: str = ""

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    def get(self) -> Any:
        """Return the value that is stored here or in the owner's class. Its methods and properties do not count."""
        if type(self.owner) is types.CellType:
            return _contents(self.owner)
        value = attributes_of(self.owner).get(self.name, MISSING)
        if value is MISSING and not isinstance(self.owner, dict):
            value = getattr(type(self.owner), self.name, MISSING)
            return MISSING if hasattr(value, "__get__") else value
        return value

    def set(self, value: Any) -> None:
        if type(self.owner) is types.CellType:
            self.owner.cell_contents = value
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        elif value is MISSING:
            attributes_of(self.owner).pop(self.name, None)
        else:
            attributes_of(self.owner)[self.name] = value


@dataclass(eq=False)
class Guard:
    """A place that was read, and what it held."""

    place: Place
    expected: Any
    value: Any = MISSING
    tensors: list[torch.Tensor] = field(default_factory=list)
    """Those in the value that were compiled in as constants."""
    registers: list[Any] = field(default_factory=list)
    """In a module's table of hooks, the code of those that `forward` adds. Earlier calls' copies do not count."""
    _is_fixed: bool = False
    """Nothing in the value counts but its identity."""
    _held: list[int] | None = None
    _items: Any = None
    """Keeps the objects alive whose ids are `_held`."""

    def holds(self, names: Names) -> bool:
        value = self.place.get()
        if self.registers:
            return value is self.value and _other_hooks(value, self.registers) == self.expected
        if self._is_unchanged(value):
            return True
        if is_same := bool(fingerprint(value, names, identity_of_container) == self.expected):
            self._remember(value, names)
        return is_same

    @property
    def is_settled(self) -> bool:
        """Right after `holds`: it holds for as long as its place, and any table there, keep their objects."""
        is_in_dict = type(self.place.owner) is not types.CellType and type(attributes_of(self.place.owner)) is dict
        return is_in_dict and not self.registers and self._is_unchanged(self.place.get())

    def _is_unchanged(self, value: Any) -> bool:
        return value is self.value and (self._is_fixed or (self._held is not None and self._held == _ids_in(value)))

    def _remember(self, value: Any, names: Names) -> None:
        """A module has many tables. If nothing in one can change in place, its items' ids tell all next time."""
        if value is self.value:
            is_opaque = type(self.expected) is Same and not isinstance(value, torch.Tensor)
            self._is_fixed = is_opaque or isinstance(value, PLAIN)
            items = [*value, *value.values()] if type(value) in (dict, OrderedDict) else None
            if items is not None and all(isinstance(x, (*PLAIN, torch.nn.Module)) or id(x) in names for x in items):
                self._held, self._items = _ids_in(value), items

    def differs_in_values(self, names: Names) -> bool:
        """Tell whether the place holds other numbers in tensors of the same shapes and types."""
        was, now = ([(x.shape, x.dtype) for x in flat_tensors(value)] for value in (self.value, self.place.get()))
        return bool(was) and was == now and not self.holds(names)


@dataclass(eq=False)
class Write:
    """What `forward` left in a place, or in a list, dict, set or deque."""

    target: Any
    before: Any
    value: Any
    label: str

    def apply(self, value: Any) -> None:
        if isinstance(self.target, Place):
            self.target.set(value)
        else:
            _refill(self.target, value)

    def take_back(self) -> None:
        """Undo the write, unless something else has been written since."""
        is_place = isinstance(self.target, Place)
        if self.target.get() is self.value if is_place else _are_same(_items(self.target), self.value):
            self.apply(self.before)


class Reads:
    """Collects the guards and the writes of one recording."""

    def __init__(self, names: Names) -> None:
        self.guards: dict[tuple[int, str], Guard] = {}
        self.writes: list[Write] = []
        self._names = names
        self._objects: dict[int, tuple[Any, str, dict[str, Any]]] = {}
        """Each watched object, its label, and its attributes from before the recording."""
        self._containers: dict[int, tuple[Any, str, Any]] = {}
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._functions: set[Any] = set()
        self._classes: set[type] = set()
        self._patches = ExitStack()

    @contextmanager
    def watching(self, module: torch.nn.Module, arguments: Any) -> Iterator[None]:
        """Note what the block reads. Afterwards its writes are in `writes`, and all is as it was before."""
        try:
            with self._patches:
                for name, part in list(module.named_modules()):
                    self._watch(part, f"model.{name}" if name else "model", with_tables=False)
                for part, label, _ in list(self._objects.values()):
                    self._note_tables(part, label)
                for path, value in arguments.items():
                    fingerprint(value, self._names, functools.partial(self._follow_callable, label=path))
                yield
        finally:
            self._take_back()

    def guard(self, places: Iterable[Place]) -> list[Guard]:
        """Return guards on what these places hold now, without a recording."""
        return [Guard(x, fingerprint(x.get(), self._names, identity_of_container), x.get()) for x in places]

    def _note(self, place: Place) -> None:
        if place.key not in self.guards:
            guard = self.guards[place.key] = Guard(place, None, place.get())

            def visit(value: Any) -> Any:
                if isinstance(value, torch.Tensor):
                    guard.tensors.append(value)
                self._follow(value, place.label)
                return identity_of_container(value)

            guard.expected = fingerprint(guard.value, self._names, visit)

    def _note_tables(self, module: torch.nn.Module, label: str) -> None:
        """`Module.__getattr__` reads these in a way that no hook sees."""
        for table in _TABLES:
            self._note(Place(module, table, f"{label}.{table}"))

    def _follow(self, value: Any, label: str) -> None:
        """Prepare to see what `forward` does with a value that it has got hold of."""
        if isinstance(value, torch.Tensor):
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_inference():
                self._constants.setdefault(id(value), (value, value.detach().clone(), value._version))
        elif isinstance(value, MUTABLE):
            self._containers.setdefault(id(value), (value, label, _items(value)))
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        elif isinstance(value, types.MethodType | functools.partial):
            is_method = isinstance(value, types.MethodType)
            parts = (value.__func__, value.__self__) if is_method else (value.func, value.args, value.keywords)  # type: ignore[union-attr]
            fingerprint(parts, self._names, lambda part: self._follow(part, label))
        elif _may_hold_settings(value):
            self._watch(value, label)

    def _follow_callable(self, value: Any, label: str) -> None:
        if callable(value):
            self._follow(value, label)

    def _follow_function(self, function: types.FunctionType) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        code = function.__code__
        if isinstance(wrapped := vars(function).get("__wrapped__"), types.FunctionType):
            self._follow_function(wrapped)
        if _is_library(code.co_filename, function.__module__):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._note(Place(cell, name, name))
        used = sorted(set(_names_in(code)))
        for name in function.__globals__.keys() & used:
            self._note(Place(function.__globals__, name, name))
            if _is_own_namespace(space := function.__globals__[name]):
                for inner in vars(space).keys() & used:
                    self._note(Place(space, inner, f"{name}.{inner}"))

    def _watch(self, owner: Any, label: str, with_tables: bool = True) -> None:
        if id(owner) in self._objects:
            return
        self._objects[id(owner)] = owner, label, dict(attributes_of(owner))
        if not self._patch(type(owner)):
            for name in list(attributes_of(owner)):
                self._note(Place(owner, name, f"{label}.{name}"))
        if with_tables and isinstance(owner, torch.nn.Module):
            self._note_tables(owner, label)

    def _patch(self, kind: type) -> bool:
        """Make the class report reads, until the recording ends. A built-in class cannot."""
        if kind in self._classes:
            return True
        usual = kind.__getattribute__

        def reporting(owner: Any, name: str) -> Any:
            if (id(owner), name) not in self.guards and id(owner) in self._objects and not name.startswith("__"):
                _, label, before = self._objects[id(owner)]
                if attributes_of(owner).get(name, MISSING) is before.get(name, MISSING):  # Else `forward` wrote it.
                    with unrecorded():
                        self._note(Place(owner, name, f"{label}.{name}"))
                        method = getattr(kind, name, None)
                        if isinstance(function := getattr(method, "fget", method), types.FunctionType):
                            self._follow_function(function)
            return usual(owner, name)  # type: ignore[call-arg]

        try:
            self._patches.enter_context(replaced(kind, "__getattribute__", reporting))
        except TypeError:
            return False
        self._classes.add(kind)
        return True

    def _take_back(self) -> None:
        places = {
            key: (guard.place, guard.value)
            for key, guard in self.guards.items()
            if key[0] not in self._objects and guard.place.get() is not guard.value
        }
        for owner, label, before in self._objects.values():
            now = attributes_of(owner)
            for name in (name for name in {**before, **now} if before.get(name, MISSING) is not now.get(name, MISSING)):
                places[id(owner), name] = Place(owner, name, f"{label}.{name}"), before.get(name, MISSING)
        self.writes = [Write(place, before, place.get(), place.label) for place, before in places.values()]
        self.writes += [
            Write(container, before, _items(container), label)
            for container, label, before in self._containers.values()
            if not _are_same(_items(container), before)
        ]
        for guard in self.guards.values():
            if guard.place.name in _HOOK_TABLES and id(guard.value) in self._containers:
                _allow_own_hooks(guard, self._containers[id(guard.value)][2])
        for write in self.writes:
            write.take_back()
        for tensor, data, version in self._constants.values():
            if tensor._version != version:
                tensor.detach().copy_(data)


def _ids_in(table: dict[Any, Any]) -> list[int]:
    return [*map(id, table), *map(id, table.values())] if table else []


def _allow_own_hooks(guard: Guard, before: dict[int, Any]) -> None:
    """On an IPU `forward` runs once, so some models register a hook in it. No two calls would find the same table."""
    if before.keys() < guard.value.keys():
        guard.registers = [_code_of(hook) for key, hook in guard.value.items() if key not in before]
        guard.expected = _other_hooks(before, guard.registers)


def _other_hooks(table: dict[int, Any], codes: list[Any]) -> list[Same]:
    return [Same(hook) for hook in table.values() if _code_of(hook) not in codes]


def _code_of(hook: Any) -> Any:
    """What stays the same when a closure, a partial or a callable object is made anew."""
    return getattr(hook.func if isinstance(hook, functools.partial) else hook, "__code__", type(hook))


def identity_of_container(value: Any) -> Any:
    """A write is done again on the container that was recorded, so an equal one cannot take its place."""
    return Same(value, by_identity=True) if isinstance(value, MUTABLE) else None


def attributes_of(owner: Any) -> Any:
    """Return the table in which the places of `owner` are kept, without calling any of its own code."""
    return owner if isinstance(owner, dict) else object.__getattribute__(owner, "__dict__")


def _may_hold_settings(value: Any) -> bool:
    """Python's own objects, such as loggers and queues, are left alone: other threads use them too."""
    package = type(value).__module__.partition(".")[0]
    is_python_s = package in sys.stdlib_module_names and package not in ("argparse", "collections", "types")
    return bool(type(value).__dictoffset__) and not (is_python_s or isinstance(value, type | types.ModuleType))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _items(container: Any) -> Any:
    """Copy what is stored. A subclass's methods may make new objects at each read, which would look like a write."""
    kind: Any = next(kind for kind in (OrderedDict, *MUTABLE) if isinstance(container, kind))
    return dict(kind.items(container)) if isinstance(container, dict) else list(kind.__iter__(container))


def _are_same(items: Any, others: Any) -> bool:
    ids = [[id(x) for x in ((*each, *each.values()) if isinstance(each, dict) else each)] for each in (items, others)]
    return ids[0] == ids[1]


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _is_own_namespace(value: Any) -> bool:
    """Tell whether this is a module or class of the user's, such as one that holds settings."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, types.ModuleType):
        return False
    return module.__name__ == "__main__" or not _is_library(vars(module).get("__file__") or "<frozen ", module.__name__)


def _is_library(file: str, module: str | None) -> bool:
    return is_installed(file) or (module or "").partition(".")[0] in OUR_PACKAGES

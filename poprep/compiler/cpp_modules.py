"""Stand-ins for the modules that an application would compile from C++ to add its own ops to a PopXL graph.

Such a module cannot be built without the Poplar SDK. Its stand-in offers the same calls, and adds a `CustomOp`.
"""

from __future__ import annotations

import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from functools import cache, partial, wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ipusim.errors import popart_exception
from ipusim.op import OPS, Op

_SDK_HEADER = re.compile(rb'^\s*#\s*include\s*[<"]pop(art|lar|ops|util|lin|nn|rand)/', re.MULTILINE)
_SHIPPED = {
    # Llama 2 and Dolly. Other programs give the same names to another rotation, so only this very kernel is replaced.
    "RotaryPosEmbedOp": ("rotary_pos_embedx.cpp", "0882eb7da1128379", "RotaryHalves"),
}
"""For a C++ class: its kernel's file, the `kernel_digest` of that, and the op of `poprep.addons` that equals it."""

_bound: dict[str, dict[str, type[Op]]] = {}
"""The ops given to `bind`, by module and then by C++ class."""
_sources: dict[str, Path] = {}
"""The C++ file of each module that cppimport was kept from compiling."""


def bind(op: type[Op], target: str) -> None:
    """Let `op` stand for the C++ class `target`, written as `module.Class`."""
    module, _, name = target.rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f"Expected a module and a class, such as 'my_op_binding.MyOp', but got {target!r}.")
    _bound.setdefault(module, {})[name] = op


@cache
def install() -> None:
    """Afterwards `import` and cppimport give a stand-in for a module that is bound or that needs the Poplar SDK."""
    sys.meta_path.insert(0, _Finder())
    if find_spec("cppimport"):
        # Its import hook goes ahead of every other finder, so a finder alone cannot keep it from compiling.
        cppimport: Any = importlib.import_module("cppimport")
        cppimport.imp_from_filepath = _sparing_sdk_modules(cppimport.imp_from_filepath)


def kernel_digest(path: Path) -> str:
    """A digest of a source file that ignores its line endings and other white space."""
    return hashlib.sha256(b"".join(path.read_bytes().split())).hexdigest()[:16]


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _sources or _bound_in(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_attribute, module.__name__)


def _sparing_sdk_modules(compile_and_import: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    @wraps(compile_and_import)
    def imp_from_filepath(filepath: str, fullname: str | None = None) -> ModuleType:
        source = Path(filepath).absolute()
        name = fullname or source.stem
        if not (_bound_in(name) or _needs_sdk(source)):
            return compile_and_import(filepath, fullname)
        _sources[name] = source
        module = module_from_spec(ModuleSpec(name, finder := _Finder()))
        finder.exec_module(module)
        return module

    return imp_from_filepath


def _needs_sdk(source: Path) -> bool:
    """Tell whether the file, or a header of its own that it includes, includes one of the SDK's."""
    text = source.read_bytes()
    headers = (source.parent / name.decode() for name in re.findall(rb'#\s*include\s*"([ -~]+?)"', text))
    return any(map(_SDK_HEADER.search, [text, *(header.read_bytes() for header in headers if header.is_file())]))


def _bound_in(module: str) -> dict[str, type[Op]]:
    """A binding may leave out the packages above its module."""
    return {name: op for key, ops in _bound.items() if f".{module}".endswith(f".{key}") for name, op in ops.items()}


def _attribute(module: str, name: str) -> Any:
    """Return a stand-in for a class of the module. Its op is looked up when it is added, so may be defined later."""
    if name.startswith("_"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    return _Params if name.endswith("Params") else _Binding(module, name)


class _Params(SimpleNamespace):
    """A C++ struct of attributes, such as `LeakyReluParams(alpha=0.1)`."""

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(_positional=values, **named)


class _Binding:
    """The C++ class of an op."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def createOpInGraph(
        self, graph: Any, inputs: Mapping[int, str], outputs: Mapping[int, str], *values: Any, **named: Any
    ) -> Any:
        """The remaining arguments are the op's attributes, or a struct of them, and then `settings`."""
        if (settings := named.pop("settings", None)) is None:
            *rest, settings = values
            values = tuple(rest)
        if struct := next((x for x in (*values, *named.values()) if isinstance(x, _Params)), None):
            named = dict(vars(struct))
            values = named.pop("_positional")
        op = self._definition()
        return graph.addCustomOp(op, self._attributes(op, values, named), inputs, outputs, settings)

    create_op_in_graph = createOpInGraph

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        raise popart_exception(
            f"{self._module}.{self._name} is C++ that needs the Poplar SDK. A poprep.CustomOp can stand in for a class "
            "with `createOpInGraph` or `create_op_in_graph`, but not for other code: replace this call with Python."
        )

    def _definition(self) -> type[Op]:
        stem = self._name.removesuffix("Op")
        named_alike = OPS.get(f"custom.{self._name}") or OPS.get(f"custom.{stem}")
        if op := _bound_in(self._module).get(self._name) or named_alike or self._shipped():
            return op
        raise popart_exception(
            f"{self._module}.{self._name} is an op written in C++, which needs the Poplar SDK. Define it in Python "
            f"before the graph is built, as `class {stem}(poprep.CustomOp)`, or call "
            f"`bind_to('{self._module}.{self._name}')` on a class of another name. See help(poprep.CustomOp)."
        )

    def _shipped(self) -> type[Op] | None:
        if self._name not in _SHIPPED or self._module not in _sources:
            return None
        file, digest, name = _SHIPPED[self._name]
        kernel = _sources[self._module].with_name(file)
        is_known = kernel.is_file() and kernel_digest(kernel) == digest
        return getattr(importlib.import_module("poprep.addons"), name) if is_known else None

    def _attributes(self, op: Any, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """A keyword names a field whatever its case and underscores: `rotaryDim` sets `rotary_dim`."""
        declared = {_spelling(field.name): field for field in fields(op) if field.init}
        keys = [*list(declared)[: len(values)], *map(_spelling, named)]
        needed = {key for key, field in declared.items() if field.default is field.default_factory is MISSING}
        if len(set(keys)) != len(values) + len(named) or not needed <= set(keys) <= declared.keys():
            given = [*map(repr, values), *(f"{key}={value!r}" for key, value in named.items())]
            raise popart_exception(
                f"{self._module}.{self._name} was given the attributes ({', '.join(given)}), but {op.__name__} has "
                f"the fields {[field.name for field in declared.values()]}. Declare one for each, in the same order."
            )
        return {declared[key].name: value for key, value in zip(keys, (*values, *named.values()))}


def _spelling(name: str) -> str:
    return name.replace("_", "").lower()

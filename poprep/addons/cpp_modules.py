"""Importing a stand-in where an application would compile a module that needs the Poplar SDK."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_SDK_HEADER = re.compile(rb'^\s*#\s*include\s*[<"]pop(art|lar|ops|util|lin|nn|rand)/', re.MULTILINE)

_bound: dict[str, dict[str, type]] = {}
"""The ops given to `bind`, by module and then by C++ class."""
sources: dict[str, Path] = {}
"""The C++ file of each module that cppimport was kept from compiling."""


def watch_cppimport() -> None:
    """Keep cppimport from compiling what needs the SDK. If it is not installed, nothing changes."""
    if "cppimport" in sys.modules or find_spec("cppimport"):
        _install_finder()
        for name in _PATCHES.keys() & sys.modules.keys():
            _PATCHES[name](sys.modules[name])


def bind(op: type, target: str) -> None:
    """Let `op` stand for the C++ class `target`, written as `module.Class`."""
    module, _, name = target.rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f"Expected a module and a class, such as 'my_op_binding.MyOp', but got {target!r}.")
    _bound.setdefault(module, {})[name] = op
    _install_finder()


def bound_in(module: str) -> dict[str, type]:
    """The ops that are bound to the module's classes. A binding may leave out the packages above its module."""
    return {name: op for key, ops in _bound.items() if f".{module}".endswith(f".{key}") for name, op in ops.items()}


class _Finder:
    """Loads the stand-ins, and patches cppimport when a program imports it."""

    def find_spec(self, fullname: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if fullname in _PATCHES and (spec := PathFinder.find_spec(fullname, path)):
            loader: Any = spec.loader
            loader.exec_module = partial(_execute_and_patch, loader.exec_module)
            return spec
        return ModuleSpec(fullname, _FINDER) if fullname in sources or bound_in(fullname) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_attribute, module.__name__)


def _install_finder() -> None:
    """It goes after cppimport's own hook, which fills `sources`, and before the search for files."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)


def _execute_and_patch(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    _PATCHES[module.__name__](module)


def _spare_imports(cppimport: Any) -> None:
    """cppimport's own hook goes ahead of every other finder, so a finder alone cannot keep it from compiling."""
    compile_and_import = cppimport.imp_from_filepath

    @wraps(compile_and_import)
    def imp_from_filepath(filepath: str, fullname: str | None = None) -> ModuleType:
        name = fullname or Path(filepath).stem
        if not _is_spared(name, filepath):
            return compile_and_import(filepath, fullname)
        _FINDER.exec_module(module := module_from_spec(ModuleSpec(name, _FINDER)))
        return module

    cppimport.imp_from_filepath = imp_from_filepath


def _spare_builds(importer: Any) -> None:
    """A program that calls `build_safely` goes on to load the result by its path, so there must be a file.

    It may have imported that function already, so the one that it calls is replaced.
    """
    build = importer.template_and_build

    @wraps(build)
    def template_and_build(filepath: str, module_data: dict[str, Any]) -> None:
        if not _is_spared(module_data["fullname"], filepath):
            return build(filepath, module_data)
        importlib.import_module("poprep.addons.library").write_empty_library(Path(module_data["ext_path"]))
        importer.checksum_save({"cfg": {}, "extra_source_filepaths": [], **module_data})

    importer.template_and_build = template_and_build


def _is_spared(name: str, filepath: str) -> bool:
    """Tell whether the module gets a stand-in, and if so note its source."""
    if is_spared := bool(bound_in(name)) or _needs_sdk(Path(filepath)):
        sources[name] = Path(filepath).absolute()
    return is_spared


def _needs_sdk(source: Path) -> bool:
    """Tell whether the file, or a header of its own that it includes, includes one of the SDK's."""
    text = source.read_bytes()
    headers = (source.parent / name.decode() for name in re.findall(rb'#\s*include\s*"([ -~]+?)"', text))
    return any(map(_SDK_HEADER.search, [text, *(header.read_bytes() for header in headers if header.is_file())]))


def _attribute(module: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    return importlib.import_module("poprep.addons.bindings").stand_in(module, name)  # It loads NumPy and the ops.


_FINDER: Any = _Finder()
_PATCHES: dict[str, Callable[[Any], None]] = {"cppimport": _spare_imports, "cppimport.importer": _spare_builds}

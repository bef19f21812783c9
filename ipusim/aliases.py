"""Second names for modules: the paths that modules had in earlier releases, and upstream's per-op paths."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType


def alias_modules(aliases: Mapping[str, str]) -> None:
    """Make `import old` give the module `new`, for each `old: new`. A package's submodules go with it."""
    _finder.aliases.update(aliases)
    # Ahead of the path finder, which would load an aliased package's submodules a second time.
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _AliasFinder(MetaPathFinder):
    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = fullname
        while package and package not in self.aliases:
            package = package.rpartition(".")[0]
        if not package:
            return None
        real = find_spec(self.aliases[package] + fullname.removeprefix(package))
        return real and ModuleSpec(fullname, _AliasLoader(real), origin=real.origin)


class _AliasLoader(Loader):
    def __init__(self, real: ModuleSpec) -> None:
        self.real = real

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.real.name)

    def get_code(self, fullname: str) -> CodeType:
        """Return the real module's code, which `python -m` asks for."""
        return self.real.loader.get_code(self.real.name)  # type: ignore[union-attr]


_finder = _AliasFinder()

"""A package's names, imported from their modules when they are first used."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, names_by_module: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return the `__getattr__`, `__dir__` and `__all__` of `package`. Spaces separate the names of one module."""
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}
    loaded = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return loaded.setdefault(name, getattr(import_module(modules[name], package), name))

    return get, lambda: sorted({*loaded, *modules}), sorted(modules)

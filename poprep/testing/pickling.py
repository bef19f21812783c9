"""Pickling functions that a new process could not import."""

from __future__ import annotations

import io
import marshal
import re
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_TEST_FILE = re.compile(r"test_.*|.*_test|conftest")


def dumps(value: Any) -> bytes:
    """Pickle closures and whatever test modules define by value, and everything else by name."""
    registered_before = cloudpickle.list_registry_pickle_by_value()
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - registered_before:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks and source lines need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType | type):
            module = sys.modules.get(value.__module__)
            if module and _is_test_module(module):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _is_test_module(module: ModuleType) -> bool:
    """pytest imports these under names that need not lead back to their files."""
    path = Path(getattr(module, "__file__", None) or "")
    # pytest also rewrites packages that have a plugin, as poprep does even in a checkout, and those must stay shared.
    installed = path.is_relative_to(sysconfig.get_path("purelib")) or module.__name__.partition(".")[0] == "poprep"
    rewritten = "@pytest_ar" in vars(module) and not installed
    return rewritten or bool(_TEST_FILE.fullmatch(path.stem))

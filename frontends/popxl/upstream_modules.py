"""Aliases for upstream's one module per op, such as `popxl.ops.relu`. Each leads to the package that has the op."""

from __future__ import annotations

import sys
from inspect import isfunction

_NOT_NAMED_AFTER_AN_OP = {
    "popxl.ops": "argminmax averagepool batch_norm convtranspose lamb maxpool pool random_seed roialign",
    "popxl.ops.collectives": "",
    "popxl.ops.var_updates": "",
    "popxl.transforms": "",
}
"""For each package, its modules besides those named after a function, such as `popxl.ops.relu`."""


def alias_op_modules() -> None:
    """Afterwards `from popxl.ops.relu import relu_` works, and `popxl.ops.relu` is still the function."""
    for package, others in _NOT_NAMED_AFTER_AN_OP.items():
        members = vars(sys.modules[package]).items()
        functions = [name for name, x in members if isfunction(x) and x.__module__.startswith(package)]
        for name in [name.rstrip("_") for name in functions if name[0] != "_"] + others.split():
            # An import that really loaded `a.b` would set the attribute `b` of `a`, and so hide the function.
            module = sys.modules.setdefault(f"{package}.{name}", sys.modules[package])
            vars(sys.modules[package]).setdefault(name, module)

"""Public functions, classes, methods and properties answer `help()`.

`python -m tests.test_docstrings` lists those that do not.
"""

import inspect
import pkgutil
from importlib import import_module
from importlib.util import find_spec

from tests.sources import PACKAGES

PUBLIC_MODULES = str.split("""
    poprep poprep.testing popart popdist popdist.popart
    popxl popxl.context popxl.dtypes popxl.errors popxl.fp8_utils popxl.random_seed popxl.remote_buffer popxl.session
    popxl.streams popxl.tensor popxl.tensorlocation popxl.testing popxl.utils
    popxl.ops popxl.ops.collectives popxl.ops.collectives.collectives popxl.ops.conditional popxl.ops.conv
    popxl.ops.negative_log_likelihood popxl.ops.utils popxl.ops.var_updates popxl.transforms popxl.transforms.autodiff
""")
NEED_TORCH = ["poptorch", "poptorch.optim", "popdist.poptorch"]
RETURNED_CLASSES = ["poprep.reports:Report", "poprep.checkpoints.checkpoint_file:CheckpointFile"]


def is_ours(value):
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return package in {path.name for path in PACKAGES}


def exported(module):
    """Without `__all__`, a package exports all that it has of ours, and a plain module what it defines."""
    for name in getattr(module, "__all__", None) or dir(module):
        value = getattr(module, name)
        is_public = name[0] != "_" and callable(value) and is_ours(value)
        if is_public and (hasattr(module, "__path__") or value.__module__ == module.__name__):
            yield value


def docstrings():
    """Return {qualified name: docstring}. A method may inherit one, but a class may not."""
    modules = map(import_module, PUBLIC_MODULES + (NEED_TORCH if find_spec("torch") else []))
    values = [*(x for module in modules for x in exported(module)), *map(pkgutil.resolve_name, RETURNED_CLASSES)]
    found = {}
    for value in values:
        name = f"{value.__module__}.{value.__name__}"
        text = value.__doc__ or ""
        is_generated = text.startswith((f"{value.__name__}(", "An enumeration."))  # By `dataclass` and by `enum`.
        found[name] = "" if is_generated else text
        for base in getattr(value, "__mro__", ()):
            if is_ours(base) and base.__module__ != "ipusim.op":
                found |= {f"{base.__module__}.{base.__name__}.{x}": inspect.getdoc(y) for x, y in methods(base)}
    return found


def methods(kind):
    """Return the names and values of the public methods and properties that a class defines."""
    members = ((name, getattr(kind, name, None)) for name in vars(kind) if name[0] != "_")
    return [(name, x) for name, x in members if isinstance(x, property) or (callable(x) and is_ours(x))]


def test_97_percent_of_public_names_have_a_docstring():
    found = docstrings()
    missing = [name for name, text in found.items() if not text]
    assert len(found) > 600
    assert len(missing) <= 0.03 * len(found), missing


if __name__ == "__main__":
    found = docstrings()
    missing = sorted(name for name, text in found.items() if not text)
    print(*missing, f"{len(found) - len(missing)} of {len(found)} have a docstring.", sep="\n")

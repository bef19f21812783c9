"""Public functions, classes, methods and properties answer `help()`.

`python -m tests.test_docstrings` lists those that do not, by the module that defines them.
"""

import inspect
from importlib.util import find_spec
from itertools import groupby

from tests.released import snapshots

NEED_TORCH = ["poptorch", "poptorch.optim", "popdist.poptorch"]


def docstrings():
    """Return {(module, public name): docstring}. Operators need none, and a class does not inherit one."""
    modules = snapshots.PUBLIC_MODULES + (NEED_TORCH if find_spec("torch") and find_spec("poptorch") else [])
    found = {}
    for section, name, value, is_code in snapshots.public_objects(modules):
        if name.startswith("__") or not (is_code or isinstance(value, property)):
            continue
        text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""
        is_generated = text.startswith((f"{name}(", "An enumeration."))  # By `dataclass` and by `enum`.
        home = getattr(getattr(value, "fget", value), "__module__", section)
        found[home, f"{section.replace(':', '.')}.{name}"] = "" if is_generated else text
    return found


def test_97_percent_of_public_names_have_a_docstring():
    found = docstrings()
    missing = [name for (_, name), text in found.items() if not text]
    assert len(found) > 1000
    assert len(missing) <= 0.03 * len(found), missing


if __name__ == "__main__":
    found = docstrings()
    missing = sorted(key for key, text in found.items() if not text)
    for module, keys in groupby(missing, key=lambda key: key[0]):
        print(f"{module}:", *dict.fromkeys(name.rpartition(".")[2] for _, name in keys))
    print(f"{len(found) - len(missing)} of {len(found)} have a docstring.")

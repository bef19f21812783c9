"""The names that an executable can hold: classes and ops with their fields, and a few fixed texts.

`python -m tests.released.stored_names COMMIT` lists them in `stored-COMMIT.txt` beside this file. Run it once for each
release. A list is a series of `[section]` lines, each followed by entries. An entry with fields has a line to itself.
"""

import inspect
import sys
import textwrap
from importlib import import_module
from pathlib import Path

from ipusim import site, state
from ipusim.op import OPS, Composite
from poprep import CustomOp
from poprep.session import codec
from poprep_collectives import Operator

FOLDER = Path(__file__).parent
# The ops of these modules exist only before lowering, or only inside the engine.
_NEVER_STORED = ("ipusim.ops.control", "ipusim.passes")


def released(commit):
    """Return a release's list as {section: entries}."""
    sections = {}
    for line in (FOLDER / f"stored-{commit}.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            entries = sections[line[1:-1]] = []
        else:
            entries += [line] if "(" in line else line.split()
    return sections


def current():
    """Return this tree's list."""
    import_module("poprep.addons.ops")
    classes = {name: kind for name, kind in codec._CLASSES.items() if name[0] != "_"}
    for name, op in OPS.items():
        is_expanded = issubclass(op, Composite) and not issubclass(op, CustomOp)
        if not (is_expanded or op.__module__.startswith(_NEVER_STORED)):
            classes[f"op:{name}"] = op
    return {
        "classes": [name + _fields(kind) for name, kind in sorted(classes.items())],
        "operators": [operator.value for operator in Operator],
        "roles": list(state.Role.__args__),
        "entries": [site.MAIN, site.WEIGHTS_FROM_HOST, site.WEIGHTS_TO_HOST],
    }


def _fields(kind):
    names = inspect.signature(kind).parameters
    return f"({', '.join(names)})" if names else ""


if __name__ == "__main__":
    lines = []
    for section, entries in current().items():
        words = " ".join(entry for entry in entries if "(" not in entry)
        lines += [f"[{section}]", *textwrap.wrap(words, 120), *(entry for entry in entries if "(" in entry)]
    with open(FOLDER / f"stored-{sys.argv[1]}.txt", "x", encoding="utf-8") as file:
        print(*lines, sep="\n", file=file)

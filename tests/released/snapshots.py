"""Lists what a release promises: its modules, its public names, its commands' flags and the names in its files.

`python tests/released/snapshots.py FOLDER` writes the lists of the installed poprep. Run it once for each release, into
a new folder beside this file. A folder is never written again.

A list is a series of `[section]` lines, each followed by entries. An entry with brackets has a line to itself.
"""

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import pkgutil
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from unittest import mock

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/modules.txt"))
PACKAGES = ("collectives", "ipusim", "launch", "popart", "popdist", "poprep", "popxl")
PUBLIC_MODULES = str.split("""
    poprep poprep.testing collectives launch.mpiexec popart popdist popdist.popart
    popxl popxl.context popxl.dtypes popxl.errors popxl.fp8_utils popxl.random_seed popxl.remote_buffer popxl.session
    popxl.streams popxl.tensor popxl.tensorlocation popxl.testing popxl.utils
    popxl.ops popxl.ops.collectives popxl.ops.collectives.collectives popxl.ops.conditional popxl.ops.conv
    popxl.ops.negative_log_likelihood popxl.ops.utils popxl.ops.var_updates popxl.transforms popxl.transforms.autodiff
""")
RETURNED_CLASSES = (
    "poprep.reports:Report",
    "poprep.checkpoints.checkpoint_file:CheckpointFile",
    "poprep.session.identity:ExecutableInfo",
)
COMMANDS = {"poprep": "poprep.cli:main", "poprun": "launch.poprun:main"}
# These make their methods on demand. The other ONNX opsets come from the same code.
_OPSETS = ("popart:AiOnnxOpset11", "popart:AiGraphcoreOpset1")
# Public modules import or define these for poprep's own use.
_MACHINERY = str.split("""
    annotations TYPE_CHECKING current_launch guard_job JOB_PREFIXES LAUNCHER_VARIABLES SUPERVISED_VARIABLE MAIN
    WEIGHTS_FROM_HOST WEIGHTS_TO_HOST Hooks FLOAT32 FLOAT8S LARGEST_SCALE Factor InputsDict core_view host_view
    is_torch_tensor
""")
_HOOKS = ["init", "new", "post_init", "init_subclass", "getattr", "setattr", "repr", "dir", "reduce", "getnewargs"]
# The ops of these modules exist only before lowering, or only inside the engine.
_NEVER_STORED = ("ipusim.ops.control", "ipusim.passes")


def read(path):
    """Return a list as {section: entries}."""
    sections = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            entries = sections[line[1:-1]] = []
        else:
            entries += [line] if "(" in line else line.split()
    return sections


def write(path, sections):
    lines = []
    for section, entries in sections.items():
        words = " ".join(entry for entry in entries if "(" not in entry)
        lines += [f"[{section}]", *textwrap.wrap(words, 120, break_on_hyphens=False), *(x for x in entries if "(" in x)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def modules():
    found = {}
    for package in PACKAGES:
        root = Path(import_module(package).__file__).parent
        paths = (path.relative_to(root).with_suffix("") for path in root.rglob("*.py") if path.stem != "__main__")
        found[package] = sorted({".".join(path.parts).removesuffix(".__init__") for path in paths} - {"__init__"})
    return found


def owner_named(section):
    """Return the module or the class that a section of the API lists."""
    owner = pkgutil.resolve_name(section if ":" in section else f"{section}:")
    return owner(import_module("popart").Builder()) if section in _OPSETS else owner


def members(owner):
    """Return the public names of a module or a class, and their values. An attribute of instances has None."""
    if inspect.ismodule(owner):
        names = getattr(owner, "__all__", None) or [name for name in dir(owner) if _is_exported(owner, name)]
    elif inspect.isclass(owner):
        bases = [base for base in owner.__mro__ if _is_ours(base) and base.__module__ != "ipusim.op"]
        names = {name for base in bases for name in _declared(base)}
    else:
        names = dir(owner)
    return {name: getattr(owner, name, None) for name in sorted(names)}


def parameters(function):
    """Return a signature as text, without annotations. A default that is no literal or enum member reads `...`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # An exception that has no constructor of its own.
        return "(*args)"
    plain = [x.replace(annotation=x.empty, default=_spelt(x.default)) for x in signature.parameters.values()]
    return str(inspect.Signature([x for x in plain if x.name != "self"]))


def public_objects(public_modules=PUBLIC_MODULES):
    """Yield (section, name, value, is_code). `is_code` is true at the first name of each function and class."""
    seen, sections = {}, [*public_modules, *RETURNED_CLASSES]
    for section in sections:
        owner = owner_named(section)
        listed_bases = [base for base in getattr(owner, "__mro__", ())[1:] if id(base) in seen]
        for name, value in members(owner).items():
            if any(name in members(base) for base in listed_bases) and name not in vars(owner):
                continue
            is_code = callable(value) and _is_ours(value) and (":" in section or id(value) not in seen)
            if is_code and ":" not in section:
                seen[id(value)] = value
                sections += [f"{section}:{name}"] * inspect.isclass(value)
            yield section, name, value, is_code


def api():
    sections = {}
    for section, name, value, is_code in public_objects():
        has_parameters = is_code and not isinstance(value, enum.EnumMeta)
        sections.setdefault(section, []).append(name + parameters(value) if has_parameters else name)
    return sections


def flags():
    """Return each command's options, with `=` after one that takes a value, and its positional arguments."""
    sections = {}

    def add(command, parser):
        sections[command] = entries = []
        for action in parser._actions:
            if isinstance(action.choices, dict):
                for name, subparser in action.choices.items():
                    add(f"{command} {name}", subparser)
            elif action.option_strings:
                entries += [flag + "=" * (action.nargs != 0) for flag in action.option_strings]
            else:
                entries.append(f"<{action.dest}>{action.nargs or ''}")

    for command, main in COMMANDS.items():
        add(command, _parser_of(pkgutil.resolve_name(main)))
    return sections


def stored():
    """Return the classes that an executable can hold, with their fields, and the values of a few fields."""
    from ipusim import site, state
    from ipusim.op import OPS, Composite
    from poprep import CustomOp
    from poprep.session import codec

    import_module("poprep.addons.ops")
    classes = {name: kind for name, kind in codec._CLASSES.items() if name[0] != "_"}
    for name, op in OPS.items():
        is_expanded = issubclass(op, Composite) and not issubclass(op, CustomOp)
        if not (is_expanded or op.__module__.startswith(_NEVER_STORED)):
            classes[f"op:{name}"] = op
    return {
        "classes": [name + _fields(kind) for name, kind in sorted(classes.items())],
        "operators": [operator.value for operator in import_module("collectives").Operator],
        "roles": list(state.Role.__args__),
        "entries": [site.MAIN, site.WEIGHTS_FROM_HOST, site.WEIGHTS_TO_HOST],
    }


def _fields(kind):
    names = inspect.signature(kind).parameters
    return f"({', '.join(names)})" if names else ""


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith((*PACKAGES, "poptorch"))


def _is_exported(module, name):
    value = getattr(module, name)
    if name[0] == "_" or name in _MACHINERY or inspect.ismodule(value):
        return False
    home = getattr(value, "__module__", module.__name__) if callable(value) else module.__name__
    return _is_ours(value) or not callable(value) if hasattr(module, "__path__") else home == module.__name__


@functools.cache
def _declared(kind):
    """Return the public names that a class adds, with the attributes that it gives to its instances."""
    if issubclass(kind, enum.Enum):
        return {name for name in (*vars(kind), *kind.__members__) if name[0] != "_"}
    names = {*vars(kind), *inspect.get_annotations(kind)}
    file = sys.modules[kind.__module__].__file__
    # `dataclass` adds special methods of its own, which differ between Pythons.
    written = {name: x for name, x in vars(kind).items() if inspect.isfunction(x) and x.__code__.co_filename == file}
    if "__init__" in written:
        tree = ast.parse(textwrap.dedent(inspect.getsource(written["__init__"])))
        targets = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
        names |= {x.attr for x in targets if ast.unparse(x.value) == "self"}
    operators = {name for name in written if name.startswith("__") and name.strip("_") not in _HOOKS}
    return {name for name in names if name[0] != "_"} | operators


@dataclasses.dataclass
class _Text:
    text: str

    def __repr__(self):
        return self.text


def _spelt(default):
    if default is inspect.Parameter.empty:
        return default
    if isinstance(default, enum.Enum):
        return _Text(default.name)
    try:
        ast.literal_eval(repr(default))
    except (SyntaxError, ValueError):
        return _Text("...")
    return default


def _parser_of(main):
    class Found(BaseException):
        pass

    def stop(parser, *args):
        raise Found(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), mock.patch("sys.argv", ["main", "x"]):
        try:
            main()
        except Found as found:
            return found.args[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for listing in (modules, api, flags, stored):
        write(folder / f"{listing.__name__}.txt", listing())

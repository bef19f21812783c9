"""A program written against a release keeps working. Additions pass here; removals and renames fail."""

import ast
import subprocess
import sys
from importlib import import_module

import pytest

from tests.released import snapshots

each_release = pytest.mark.parametrize("release", snapshots.RELEASES, ids=lambda folder: folder.name)

# These sort out the released form of a call in their own code, which a signature does not show.
# tests/poprep/storage calls them in that form.
READ_OLD_CALLS = {"poprep.load_checkpoint", "poprep:CheckpointManager.restore"}


def parse(signature):
    """Return the positional names, the names that can be keywords, each name's default, and which stars there are."""
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [x.arg for x in arguments.posonlyargs + arguments.args]
    keywords = {x.arg for x in arguments.args + arguments.kwonlyargs}
    defaults = dict.fromkeys(positional) | dict(zip(positional[::-1], arguments.defaults[::-1]))
    defaults |= dict(zip((x.arg for x in arguments.kwonlyargs), arguments.kw_defaults))
    stars = {star for star, x in {"*": arguments.vararg, "**": arguments.kwarg}.items() if x}
    return positional, keywords, {name: x and ast.unparse(x) for name, x in defaults.items()}, stars


def takes_every_call(old, new):
    """Tell whether each call that fits the signature `old` means the same to `new`."""
    (old_positional, old_keywords, old_defaults, old_stars), (positional, keywords, defaults, stars) = (
        parse(old),
        parse(new),
    )
    if len(old_positional) > len(positional) or not (old_keywords <= keywords and old_stars <= stars):
        return False
    now = dict(zip(old_positional, positional)) | {name: name for name in old_keywords}
    return (
        [now[name] for name in old_positional] == positional[: len(old_positional)]
        and all(default in (None, defaults[now[name]]) for name, default in old_defaults.items())
        and all(default for name, default in defaults.items() if name not in now.values())
    )


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(z, /, b, c=1, *, d=2)", True),
        ("(a, b=0, c=1, d=2, e=3, **rest)", True),
        ("(a, /, b, c=1)", False),
        ("(a, /, x, c=1, *, d=2)", False),
        ("(a, /, b, c=5, *, d=2)", False),
        ("(a, /, b, c, *, d=2)", False),
        ("(a, /, b, e=0, c=1, *, d=2)", False),
        ("(a, /, b, *, c=1, d=2)", False),
        ("(a, b, /, c=1, *, d=2)", False),
        ("(a, /, b, c=1, *, d=2, e)", False),
    ],
)
def test_which_changes_of_a_signature_are_breaks(new, is_kept):
    assert takes_every_call("(a, /, b, c=1, *, d=2)", new) == is_kept


@each_release
def test_every_public_name_takes_its_released_parameters(release):
    breaks = []
    for section, entries in snapshots.read(release / "api.txt").items():
        owner = snapshots.owner_named(section)
        present = snapshots.members(owner)
        for entry in entries:
            name, bracket, rest = entry.partition("(")
            if name not in present and not hasattr(owner, name):
                breaks.append(f"{section}.{name} is gone")
            elif f"{section}.{name}" in READ_OLD_CALLS:
                continue
            elif bracket and not takes_every_call(bracket + rest, now := snapshots.parameters(getattr(owner, name))):
                breaks.append(f"{section}.{entry} is now {now}")
    assert breaks == []


@each_release
def test_every_module_imports_by_its_released_path(release):
    missing = []
    for package, modules in snapshots.read(release / "modules.txt").items():
        for name in (f"{package}.{module}" for module in modules):
            try:
                module = import_module(name)
            except ImportError as error:
                missing.append(f"{name}: {error}")
            else:
                assert sys.modules[module.__name__] is module, f"{name} was loaded a second time"
    assert missing == [], "A module that moves needs a row in ipusim/moved.py."


def test_a_released_path_works_as_the_first_import_of_a_process(tmp_path):
    code = "from launch.mpiexec import find_mpiexec; import collectives.reference as r; print(r.__name__)"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("poprep_collectives.reference\n", "")


@each_release
def test_every_command_takes_its_released_arguments(release):
    present = snapshots.flags()
    for command, entries in snapshots.read(release / "flags.txt").items():
        assert {x for x in entries if x[0] == "-"} - set(present[command]) == set(), command
        # A positional argument may get another name, or become optional, repeatable or the rest of the line (`...`).
        old, new = ([x.partition(">")[2] for x in listed if x[0] == "<"] for listed in (entries, present[command]))
        allowed = {"": ("", "?", "+", "*", "..."), "?": ("?", "*"), "+": ("+", "*"), "*": ("*",), "...": ("...",)}
        assert len(new) >= len(old) and all(now in allowed[then] for then, now in zip(old, new)), command
        assert set(new[len(old) :]) <= {"?", "*"}, command

"""poprun's command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NoReturn

from poprep_launch.config import read_config, write_config
from poprep_launch.errors import LaunchError

_ANSWERS = dict.fromkeys(("yes", "on", "true", "1"), True) | dict.fromkeys(("no", "off", "false", "0"), False)
_HARDWARE_SWITCHES = (
    *("--offline-mode", "--update-partition", "--reset-partition", "--remove-partition", "--numa-aware"),
    *("--synchronise-python-venv", "--synchronise-poplar-sdk", "--distribute-ssh-keys"),
)
_HARDWARE_VALUES = (
    *("--vipu-server-host", "--vipu-server-port", "--vipu-server-timeout", "--vipu-partition", "--vipu-cluster"),
    *("--vipu-allocation", "--sync-type", "--ipu-link-topology", "--ipu-link-routing-type", "--offline-target"),
    *("--process-placement", "--host-subnet", "--autoreport-dir"),
)
_SWITCHES = ("--print-topology", "--tag-output", *_HARDWARE_SWITCHES)
_FLAGS = ("-h", "--help", "--version", "-v", "-vv", "-vvv", "--verbose", "--vv", "--vvv")
_REPEATABLE = (
    "--host",
    "--mpi-global-args",
    "--mpi-local-args",
    "--instance-mpi-local-args",
    "--only-output-from-instance",
)
_CONFIG_OPTIONS = ("--import-config", "--export-config")
_GRACE_HELP = "time to finish after a signal that ends the job (default: no limit for SIGTERM, 3 for Ctrl-C)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See poprun --help.")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> NoReturn:
        from importlib.metadata import version  # Late, because it would be a third of poprun's start-up time.

        print(f"poprun (poprep {version('poprep')})")
        parser.exit()


def parse_options(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options, with the program and its arguments as `command`. Import and export config files."""
    given, command = _split(argv)
    options = _parse(given)
    settings: list[str] = []
    if options.import_config:
        for place, setting in read_config(options.import_config):
            _check_setting(place, setting)
            settings.append(setting)
        # Options that may repeat would otherwise add to the file's values rather than override them.
        overridden = set(map(_name, given))
        settings = [setting for setting in settings if _name(setting) not in overridden]
        options = _parse([*settings, *given])
    if options.export_config:
        values = [word for word in (*settings, *given) if "=" in word and _name(word) not in _CONFIG_OPTIONS]
        write_config(options.export_config, values)
    options.command = command
    return options


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return poprun's options, each as one word, and the rest. argparse cannot take values that start with a dash."""
    options, rest = [], list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("-H"):
            word = "--host" + (f"={word[2:].removeprefix('=')}" if word[2:] else "")
        if word in _SWITCHES:
            word += "=" + (rest.pop(0) if rest and rest[0].lower() in _ANSWERS else "yes")
        elif "=" not in word and word not in _FLAGS and rest:
            word += "=" + rest.pop(0)
        options.append(word)
    return options, rest


def _parse(words: Sequence[str]) -> argparse.Namespace:
    # V-IPU's options vary between SDK releases, and none of them means anything here.
    return _parser().parse_args([word for word in words if not word.startswith("--vipu-")])


def _name(word: str) -> str:
    """The option's name, spelt out if it is one that config files treat specially."""
    start = word.partition("=")[0]
    return next((name for name in (*_REPEATABLE, *_CONFIG_OPTIONS) if name.startswith(start)), start)


def _check_setting(place: str, setting: str) -> None:
    try:
        if _name(setting) in _CONFIG_OPTIONS:
            raise LaunchError("a config file cannot import or export another.")
        _parse([setting])
    except LaunchError as error:
        raise LaunchError(f"{place}: {error}") from None


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="poprun",
        usage="poprun [options] program [arguments]",
        description="Run a program as several PopDist instances, one MPI rank each, on simulated IPUs.",
        epilog="POPREP_MPIEXEC names the MPI launcher to use.",
    )
    add = parser.add_argument
    add("--version", action=_ShowVersion, nargs=0, help="show poprep's version and exit")
    add("--num-replicas", type=_count, default=1, metavar="R", help="replicas in the whole job (default 1)")
    add("--num-instances", type=_count, default=1, metavar="N", help="processes, with R/N replicas each (default 1)")
    add("--ipus-per-replica", type=_count, default=1, metavar="K", help="(default 1)")
    add("--num-ilds", type=_count, default=1, metavar="D", help="IPU-Link domains that the IPUs form (default 1)")
    add("-H", "--host", action="append", default=[], metavar="HOSTS", help="such as a,b or node[0-2,4]")
    for scope in ("global", "local"):
        add(f"--mpi-{scope}-args", action="append", default=[], metavar="ARGS", help="for mpirun, spelt as Open MPI's")
    add("--instance-mpi-local-args", action="append", default=[], metavar="I:ARGS", help="-x options for instance I")
    add("--only-output-from-instance", action="append", default=[], metavar="I", help="hide the others' output")
    add("--tag-output", type=_answer, default=True, metavar="yes|no", help="start lines with [1,I]<stdout>: (yes)")
    add("--print-topology", type=_answer, default=False, metavar="yes|no", help="show each instance's replicas")
    add("--grace-period", type=_seconds, metavar="SECONDS", help=_GRACE_HELP)
    add("--executable-cache-path", metavar="FOLDER", help="where sessions cache their executables")
    add("--import-config", metavar="FILE", help="read options from FILE; the command line overrides them")
    add("--export-config", metavar="FILE", help="write the options to FILE")
    add("-v", "--verbose", action="count", default=0, help="show the mpirun command; -vv adds the environment")
    add("--vv", "--vvv", dest="verbose", action="store_const", const=2, help=argparse.SUPPRESS)
    hardware = parser.add_argument_group("hardware allocation, accepted and without effect")
    for name in _HARDWARE_SWITCHES:
        hardware.add_argument(name, type=_answer, metavar="yes|no")
    for name in _HARDWARE_VALUES:
        hardware.add_argument(name, metavar="VALUE")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 30")


def _answer(text: str) -> bool:
    if text.strip().lower() not in _ANSWERS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(_ANSWERS)}")
    return _ANSWERS[text.strip().lower()]

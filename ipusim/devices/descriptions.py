"""A system as plain data, which is how users describe their own chips and links."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple, get_args

from ipusim.devices.chips import Chip, Link
from ipusim.devices.systems import System, UnsuitableSystem, find_system


class _Range(NamedTuple):
    """The lower limits catch a figure in giga or tera units, and the upper ones keep a report quick."""

    least: float
    most: float
    unit: str
    is_whole: bool = False


_FLOPS, _RATE = _Range(1e6, 1e24, "FLOP/s"), _Range(1e6, 1e24, "bytes a second")
_SIZES = {"ipus": _Range(1, 2**24, "IPUs", True), "domain_ipus": _Range(1, 2**12, "IPUs", True)}
_CHIP = {
    "tiles": _Range(1, 2**20, "tiles", True),
    "tile_bytes": _Range(1024, 2**42, "bytes", True),
    "clock_hz": _Range(1e6, 1e12, "Hz"),
    "float32_flops": _FLOPS,
    "float16_flops": _FLOPS,
    "float8_flops": _FLOPS,
    "memory_rate": _RATE,
    "streaming_bytes": _Range(0, 2**60, "bytes", True),
    "hop_seconds": _Range(0, 0.01, "seconds"),
}
_LINKS: dict[str, _Range] = dict.fromkeys(get_args(Link), _RATE)


def describe_system(system: System) -> dict[str, Any]:
    """Return the whole description from which `described_system` would make this system."""
    chip = {key: getattr(system.chip, key) for key in ("name", *_CHIP)}
    sizes = {key: getattr(system, key) for key in _SIZES}
    return {"name": system.name, **sizes, "chip": chip, "links": dict(system.chip.link_rates)}


def described_system(description: object, name: str = "custom") -> System:
    """Make a system, or raise `UnsuitableSystem`. The system that "like" names supplies the figures that are absent."""
    given = _section(description, "The description", ["name", "like", *_SIZES, "chip", "links"])
    given_chip = _section(given.get("chip", {}), '"chip"', ["name", *_CHIP])
    given_links = _section(given.get("links", {}), '"links"', _LINKS)
    base = find_system(given["like"]) if "like" in given else None
    defaults = describe_system(base) if base else {"chip": {}, "links": {}}
    sizes = _numbers(defaults | given, _SIZES)
    if sizes["domain_ipus"].bit_count() != 1:
        raise UnsuitableSystem(f'"domain_ipus" must be a power of two, as devices are, but is {sizes["domain_ipus"]}.')
    figures, links = _numbers(defaults["chip"] | given_chip, _CHIP), _numbers(defaults["links"] | given_links, _LINKS)
    chip_name = _name(given_chip, base.chip.name if base and not given_chip else "custom")
    return System(_name(given, name), Chip(chip_name, link_rates=links, sources=(), **figures), **sizes)


def _section(section: object, title: str, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise UnsuitableSystem(f"{title} must map keys to values, but is a {type(section).__name__}.")
    if unknown := [key for key in section if key not in keys]:
        raise UnsuitableSystem(f"{title} has the unknown key {unknown[0]!r}. Its keys are: {', '.join(keys)}.")
    return dict(section)


def _numbers(section: Mapping[str, Any], ranges: Mapping[str, _Range]) -> dict[Any, Any]:
    if missing := [key for key in ranges if key not in section]:
        raise UnsuitableSystem(
            f'The description lacks {", ".join(missing)}. Give each, or add "like": "bow-pod64" to take what is '
            "absent from that system."
        )
    return {key: _number(key, section[key], allowed) for key, allowed in ranges.items()}


def _number(key: str, value: Any, allowed: _Range) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and allowed.least <= value <= allowed.most) or (allowed.is_whole and value % 1):
        raise UnsuitableSystem(
            f'"{key}" must be a {"whole " if allowed.is_whole else ""}number of {allowed.unit} from '
            f"{allowed.least:.8g} to {allowed.most:.8g}, but is {value!r}. Write it with no unit or prefix, such as "
            "64e9 for 64 giga."
        )
    return int(value) if allowed.is_whole else float(value)


def _name(section: Mapping[str, Any], default: str) -> str:
    name = section.get("name", default)
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise UnsuitableSystem(f'"name" must be one line of text, but is {name!r}.')
    return name

"""Pods and servers, by name."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ipusim.devices.chips import ARCHITECTURES, BOW, C600, MK1, MK2, Chip
from ipusim.errors import popart_exception


class UnsuitableSystem(popart_exception, ValueError):
    """A system that does not exist, or is too small for the job."""


@dataclass(frozen=True)
class System:
    """A Pod, or a server of cards."""

    name: str
    chip: Chip
    ipus: int
    domain_ipus: int
    """IPU-Links join this many IPUs into a link domain. GW-Links join the domains."""


@dataclass(frozen=True)
class _Family:
    prefix: str
    chip: Chip
    domain_ipus: int
    is_pod: bool
    """A server of cards is one link domain, whereas a Pod can have any number."""

    def system(self, ipus: int) -> System:
        return System(f"{self.prefix}{ipus}", self.chip, ipus, self.domain_ipus)


_BOW, _MK2 = _Family("bow-pod", BOW, 64, True), _Family("ipu-pod", MK2, 64, True)
_C600, _MK1 = _Family("c600x", C600, 8, False), _Family("mk1x", MK1, 16, False)
_SPELLINGS = {
    **dict.fromkeys(["bowpod", "bow"], _BOW),
    **dict.fromkeys(["ipupod", "mk2pod", "pod", "mk2"], _MK2),
    **dict.fromkeys(["c600x", "c600"], _C600),
    **dict.fromkeys(["mk1x", "mk1"], _MK1),
}
_NAME = re.compile(rf"({'|'.join(_SPELLINGS)})([1-9][0-9]{{0,6}})?")


def find_system(name: str) -> System:
    """Return the system of that name, such as "bow-pod64", or raise `UnsuitableSystem`.

    Case, spaces, hyphens and underscores do not matter. A name without a size means one link domain.
    """
    if match := _NAME.fullmatch(re.sub(r"[\s_-]", "", str(name).lower())):
        family = _SPELLINGS[match[1]]
        ipus = int(match[2] or family.domain_ipus)
        if ipus.bit_count() == 1 and (family.is_pod or ipus <= family.domain_ipus):
            return family.system(ipus)
    raise UnsuitableSystem(
        f"Unknown system {name!r}. Use bow-podN or ipu-podN with N a power of two (such as bow-pod16, bow-pod64 or "
        "ipu-pod256), c600 (8 cards) or mk1 (16 IPUs)."
    )


def default_system(ipus: int, architecture: str = "ipu2") -> System:
    """One link domain of the architecture's chips, or as many as `ipus` need."""
    chip = ARCHITECTURES.get(architecture, BOW)
    family = next(family for family in _SPELLINGS.values() if family.chip is chip)
    return family.system(max(family.domain_ipus, 1 << (ipus - 1).bit_length()))

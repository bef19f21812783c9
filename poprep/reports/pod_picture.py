"""The system's IPUs, with the replicas, groups and ranks that a job puts on them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ipusim.devices import Placement
from poprep.reports.markup import box, label, picture
from poprep_collectives import Grouping

_CELL, _PITCH = 26, 30
_ROWS = 2  # IPU-Links form a ladder, with a pair of IPUs on each rung.
_MACHINE, _MACHINE_GAP = 4, 6
_LEFT, _DOMAIN_HEIGHT = 66, 90
_SHOWN_DOMAINS = 16


def pod_picture(placement: Placement, grouping: Grouping) -> Element:
    """Draw a row for each link domain, and a cell for each IPU with its replica's number in its group's colour."""
    system = placement.system
    per_domain = min(system.ipus, system.domain_ipus)
    all_domains = math.ceil(system.ipus / per_domain)
    domains = min(all_domains, _SHOWN_DOMAINS)
    shapes = []
    for domain in range(domains):
        top = domain * _DOMAIN_HEIGHT
        ipus = range(domain * per_domain, min((domain + 1) * per_domain, system.ipus))
        shapes.append(label(0, top + _PITCH + 3, f"domain {domain}"))
        shapes += (shape for ipu in ipus for shape in _ipu(placement, grouping, ipu, _x(ipu - ipus.start), top))
        shapes += _ranks(placement, ipus, top + _ROWS * _PITCH + 2)
    height = domains * _DOMAIN_HEIGHT - 6
    if hidden := all_domains - domains:
        shapes.append(label(_LEFT, (height := height + 18) - 6, f"and {hidden:,} more link domains"))
    return picture(_x(per_domain - 1) + _PITCH, height, f"Replicas on {system.name}", shapes)


def _x(position: int) -> int:
    return _LEFT + position // _ROWS * _PITCH + position // _MACHINE * _MACHINE_GAP


def _ipu(placement: Placement, grouping: Grouping, ipu: int, x: int, top: int) -> Iterator[Element]:
    y = top + 1 + ipu % _ROWS * _PITCH
    replica, virtual_graph = divmod(ipu, placement.stride)
    if replica >= placement.replicas or virtual_graph >= placement.ipus_per_replica:
        yield box(x, y, _CELL, _CELL, f"IPU {ipu}: unused", rx=4, class_="unused")
        return
    group = int(grouping.group_of[replica])
    hint = f"IPU {ipu}: replica {replica}, virtual graph {virtual_graph}, group {group}, rank {placement.rank_of(ipu)}"
    # Steps of the golden angle keep any number of groups' hues apart.
    yield box(x, y, _CELL, _CELL, hint, rx=4, fill=f"hsl({(212 + 137.5 * group) % 360:.0f} 62% 78%)")
    yield label(x + _CELL / 2, y + 17, str(replica), "middle", "inside")


def _ranks(placement: Placement, ipus: range, y: int) -> Iterator[Element]:
    """A bar under each rank's IPUs. Where a rung holds two ranks, their bars share its width."""
    used = range(ipus.start, min(ipus.stop, placement.occupied))
    step = placement.occupied // placement.ranks
    for rank in dict.fromkeys(map(placement.rank_of, used)):
        first, last = max(rank * step, used.start) - ipus.start, min((rank + 1) * step, used.stop) - ipus.start - 1
        left = _x(first) + first % _ROWS * _PITCH / _ROWS
        right = _x(last) + _CELL - (_ROWS - 1 - last % _ROWS) * _PITCH / _ROWS
        yield box(left, y, right - left, 3, f"rank {rank}", rx=1.5, class_="rank")
        yield label((left + right) / 2, y + 16, f"rank {rank}" if right - left > 50 else str(rank), "middle")

"""The bytes that each step sends, and over which links."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from ipusim.cost.steps import DeviceStep, Schedule
from ipusim.devices import Link, Placement
from ipusim.ops.across_ipus import IpuAllReduce
from ipusim.ops.collective import AllGather, AllReduce, Collective
from ipusim.ops.transfer import HostLoad, IpuCopy, RemoteLoad, RemoteOp, StreamOp
from poprep_collectives import Grouping, Operator
from poprep_collectives.shards import shard_length

Category = Literal["collective", "copy", "host", "remote"]


@dataclass(frozen=True)
class Transfer:
    """What one replica sends or receives."""

    category: Category
    operation: str
    subject: str
    ipu: int
    source: str
    links: Mapping[Link, Fraction]
    """Bytes, each time."""
    hops: int = 1
    grouping: Grouping | None = None
    times: int = 1

    @property
    def total(self) -> Fraction:
        """The bytes on all links, in a whole run."""
        return self.times * sum(self.links.values(), Fraction())


def measure_traffic(schedule: Schedule, transfers: Mapping[DeviceStep, Transfer]) -> list[Transfer]:
    """The transfers of one run, largest first. Those that differ only in when they happen are merged."""
    merged: dict[tuple[object, ...], Transfer] = {}
    for step, times in schedule.main.walk():
        if times and (new := transfers.get(step)):
            key = (new.operation, new.subject, new.ipu, new.source, new.grouping, *new.links.items())
            merged[key] = replace(new, times=times + (merged[key].times if key in merged else 0))
    return sorted(merged.values(), key=lambda transfer: -transfer.total)


def transfer_of(step: DeviceStep, placement: Placement) -> Transfer | None:
    """Return what the step sends or receives each time that it runs, or None if nothing leaves its IPU."""
    op, operand = step.op, step.operand
    if operand is None or getattr(op, "operator", None) is Operator.LOCAL:
        return None
    size = operand.nbytes

    def transfer(category: Category, operation: str, link: Link, sent: Fraction | int, subject: str = "") -> Transfer:
        subject = subject or step.subject
        return Transfer(category, operation, subject, step.ipu, step.site.source, {link: Fraction(sent)})

    if isinstance(op, Collective) and op.grouping.size > 1:
        members = op.grouping.size
        if isinstance(op, AllReduce):
            operation, passes = "all-reduce", 2
        elif isinstance(op, AllGather):
            operation, passes, size = "all-gather", 1, members * size
        else:
            operation, passes = "reduce-scatter", 1
            size = members * shard_length(operand.size, members) * operand.dtype.itemsize
        links = _ring(passes * size, members, placement.domains_spanned(op.grouping))
        hops = passes * (members - 1)
        return Transfer("collective", operation, step.subject, step.ipu, step.site.source, links, hops, op.grouping)
    if isinstance(op, IpuAllReduce) and op.forward and (members := len(set(op.ipus))) > 1:
        sent = Fraction(2 * size * (members - 1), members)
        return transfer("copy", "all-reduce over IPUs", placement.link(min(op.ipus), max(op.ipus)), sent)
    if isinstance(op, IpuCopy) and op.source != op.destination:
        return transfer("copy", f"copy from IPU {op.source}", placement.link(op.source, op.destination), size)
    if isinstance(op, StreamOp):
        return transfer("host", "host load" if isinstance(op, HostLoad) else "host store", "host", size, op.stream)
    if isinstance(op, RemoteOp):
        operation = "remote load" if isinstance(op, RemoteLoad) else "remote store"
        return transfer("remote", operation, "streaming memory", size)
    return None


def _ring(size: int, members: int, domains: int) -> dict[Link, Fraction]:
    """A ring within each link domain, then one across them on each member's share: (k - 1) / k of `size` in all."""
    share = Fraction(size * domains, members)
    links: dict[Link, Fraction] = {"ipu-link": size - share, "gw-link": share * (domains - 1) / domains}
    return {link: sent for link, sent in links.items() if sent}

"""A likely mistake, and the simplest kind: a NaN."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.ops.transfer import HostLoad
from poprep.tracing.points import VARIABLE, Place, spelled
from poprep.tracing.record import Record

Kind = Literal[
    "partial product", "gradient group", "sum or mean", "summed twice", "equal masks", "unequal masks", "nan"
]

_HEADINGS: dict[Kind, str] = {
    "partial product": "A partial product is used as if it were whole",
    "gradient group": "A gradient is not reduced over its weight's group",
    "sum or mean": "Some gradients are summed and others averaged",
    "summed twice": "A sum over replicas is summed again",
    "equal masks": "Equal random numbers meet different data",
    "unequal masks": "Replicas of one model draw different random numbers",
    "nan": "The first NaN is",
}


@dataclass(frozen=True)
class Finding(Place):
    """Print it for the whole story. `replicas` are those that the `evidence` speaks of."""

    kind: Kind
    evidence: str

    def __str__(self) -> str:
        return self._text(_HEADINGS[self.kind], *re.split(r"(?<=\.) (?=[A-Z])", self.evidence))

    __repr__ = __str__


def first_nan(record: Record) -> Finding | None:
    """Find where the NaNs in the run's results begin. One that the program masks out again is no mistake."""

    def replicas_at(number: int, iteration: int) -> np.ndarray:
        return np.flatnonzero(np.isnan(record.sample(number).statistics[:, iteration, 2]))

    pending = []
    for number in (number for number, point in enumerate(record.points) if point.result):
        pending += [
            (number, int(x)) for x in np.flatnonzero(np.isnan(record.sample(number).statistics[..., 2]).any(0))[:1]
        ]
    seen, found = set(pending), []
    while pending:
        number, iteration = pending.pop()
        point = record.points[number]
        if iteration < point.recorded:
            if not len(replicas_at(number, iteration)):
                continue
            found.append((point.time(iteration), number, iteration))
        pending += (new := set(record.earlier(number, point.time(iteration))) - seen)
        seen |= new
    if not found:
        return None
    time, number, iteration = min(found)
    point, replicas = record.points[number], replicas_at(number, iteration)
    origin = {VARIABLE: "is there when the run starts", HostLoad.__name__: "comes from the host"}.get(
        point.op, "arises"
    )
    evidence = f"It {origin} on {spelled(replicas)}."
    for other, index in record.earlier(number, time):
        if index < (source := record.points[other]).recorded:
            least, greatest = record.sample(other).statistics[replicas[0], index, 2:]
            evidence += f" The input {(source.names or [source.op])[0]!r} lies between {least:.6g} and {greatest:.6g}."
    place = record.run, record.micro_batch(time), point.op, point.site, point.code, tuple(replicas.tolist())
    return Finding(*place, "nan", evidence)

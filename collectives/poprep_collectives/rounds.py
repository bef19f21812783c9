"""Running collectives as rounds of messages, so that many small ones cost the latency of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from poprep_collectives.transport import Messages, Transport

T = TypeVar("T")

Round = tuple[Messages, Messages]
"""What to send, and the arrays to receive into."""
Rounds = Generator[Round, None, T]

ROUND_BYTES = 1 << 22
"""About the most temporary memory that one round takes, however large or many the collectives are."""


class Exchange(NamedTuple):
    """A collective that has not started. Pass it to `run_together`."""

    rounds: Rounds[np.ndarray]
    temporary_bytes: int
    """About what it would take in a single round. Every rank gives the same figure."""


def run_together(exchanges: Sequence[Exchange], transport: Transport, label: str) -> list[np.ndarray]:
    """Run independent collectives, and return their results. Small ones share their rounds."""
    results: list[np.ndarray] = []
    for batch in _batches(exchanges):
        rounds = merged(batch)
        try:
            while True:
                transport.exchange(*next(rounds), label)
        except StopIteration as stop:
            results += stop.value
    return results


def merged(parts: Sequence[Rounds[T]]) -> Rounds[list[T]]:
    """Run `parts` side by side: round k has the messages of each one's round k."""
    if len(parts) == 1:
        return [(yield from parts[0])]
    results: dict[int, T] = {}
    while len(results) < len(parts):
        sends, receives = empty_round()
        for number, part in enumerate(parts):
            if number in results:
                continue
            try:
                for joined, messages in zip((sends, receives), next(part)):
                    for peer, arrays in messages.items():
                        joined[peer] += arrays
            except StopIteration as stop:
                results[number] = stop.value
        if sends or receives:
            yield sends, receives
    return [results[number] for number in range(len(parts))]


def empty_round() -> Round:
    """Return a round to append messages to."""
    return defaultdict(list), defaultdict(list)


def _batches(exchanges: Sequence[Exchange]) -> Iterator[list[Rounds[np.ndarray]]]:
    batch: list[Rounds[np.ndarray]] = []
    size = 0
    for exchange in exchanges:
        if batch and size + exchange.temporary_bytes > ROUND_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(exchange.rounds)
        size += exchange.temporary_bytes
    yield batch

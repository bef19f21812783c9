"""What collectives need from a network: one exchange of byte buffers between pairs of ranks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from poprep_collectives.errors import CollectiveError

Messages = dict[int, list[np.ndarray]]
"""Contiguous arrays by peer rank. Both sides list a pair's arrays in the same order, with the same sizes."""

_FIRST_MESSAGE_BYTES = 512


class Transport(Protocol):
    """The link from `rank` to the other ranks of a job of `size`."""

    rank: int
    size: int

    def exchange(self, sends: Messages, receives: Messages, label: str) -> None:
        """Send `sends` and fill `receives`. Both sides must give the same `label`, which errors show."""


class SoloTransport:
    """The transport of a process that simulates every replica itself."""

    rank = 0
    size = 1

    def exchange(self, sends: Messages, receives: Messages, label: str) -> None:
        """Do nothing, or raise CollectiveError if any peer is named."""
        if peers := sorted({*sends, *receives}):
            raise CollectiveError(f"{label} needs ranks {peers}, but this process runs alone.")


def share(transport: Transport, value: Any, ranks: Iterable[int], label: str) -> dict[int, Any]:
    """Give each of `ranks` the JSON-like `value` of all of them. Short values take one round."""
    peers = [rank for rank in ranks if rank != transport.rank]
    text = json.dumps(value).encode()
    packet = (len(text).to_bytes(8, "little") + text).ljust(_FIRST_MESSAGE_BYTES)
    head, tail = np.split(np.frombuffer(packet, np.uint8), [_FIRST_MESSAGE_BYTES])
    heads = {peer: [np.empty_like(head)] for peer in peers}
    transport.exchange({peer: [head] for peer in peers}, heads, label)
    ends = {peer: 8 + int.from_bytes(heads[peer][0][:8].tobytes(), "little") for peer in peers}
    tails = {peer: [np.empty(end - len(head), np.uint8)] for peer, end in ends.items() if end > len(head)}
    if tails or len(tail):
        transport.exchange({peer: [tail] for peer in peers if len(tail)}, tails, label)
    texts = {peer: np.concatenate(heads[peer] + tails.get(peer, []))[8 : ends[peer]].tobytes() for peer in peers}
    return {rank: json.loads(text) for rank, text in sorted({**texts, transport.rank: text}.items())}

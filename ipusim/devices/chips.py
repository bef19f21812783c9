"""Nominal figures for one IPU of each kind. None was measured here, and those marked "derived" are not published."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ipusim.types import FLOAT8S, HALVES

Link = Literal["ipu-link", "gw-link", "host", "streaming memory"]

SOURCES = {
    "citadel": "Jia et al., Dissecting the Graphcore IPU Architecture via Microbenchmarking, arXiv 1912.03413",
    "hanlon": "J. Hanlon, New chips for machine intelligence, 2019",
    "gc200": "Graphcore's figures for the Colossus Mk2 GC200",
    "guide": "Graphcore, IPU Programmer's Guide",
    "bow": "Graphcore, Bow-2000 and Bow Pod64 datasheets",
    "c600": "Graphcore, C600 datasheet",
    "toolkit": "IPUToolkit.jl documentation (clock rates, bytes per tile)",
    "gateway": "graphcore/examples, EfficientDet README (5.5 GB/s to the host through the gateway)",
    "addons": "popxl-addons, remote variables tutorial (streaming memory is 3 to 20 times slower than IPU-Links)",
}


@dataclass(frozen=True)
class Chip:
    """Rates are per second, for one IPU, and those of links are one way."""

    name: str
    tiles: int
    tile_bytes: int
    clock_hz: float
    float32_flops: float
    float16_flops: float
    float8_flops: float
    memory_rate: float
    link_rates: Mapping[Link, float]
    streaming_bytes: int
    sources: tuple[str, ...]
    """Keys of `SOURCES`. A chip that a user described has none."""
    hop_seconds: float = 0.13e-6
    """The latency between two tiles of a Mk1, which stands in for that of one step of a ring."""

    @property
    def memory_bytes(self) -> int:
        """The memory of all tiles together."""
        return self.tiles * self.tile_bytes

    @property
    def exchange_rate(self) -> float:
        """Bytes that all tiles together can receive from other tiles: 4 for each in a cycle."""
        return 4 * self.tiles * self.clock_hz

    def flop_rate(self, dtype: np.dtype) -> float:
        """Return the matrix units' peak FLOP/s. No IPU has bfloat16, so it gets the rate of float16."""
        if dtype in FLOAT8S:
            return self.float8_flops
        return self.float16_flops if dtype in HALVES else self.float32_flops

    def vector_rate(self, dtype: np.dtype) -> float:
        """Return the vector units' peak FLOP/s: a multiply-add on 64 bits, for each tile in a cycle."""
        return 2 * 8 / max(dtype.itemsize, 2) * self.tiles * self.clock_hz


_PCIE4 = 32e9
_IPU_LINK = 512e9 / 8
_GW_LINK = 2 * 100e9 / 8 / 4  # The four IPUs of a machine share two.


def _card_links(ipu_link: float) -> dict[Link, float]:
    """A PCIe card has neither gateway nor streaming memory: what would use those goes through its host."""
    return {"ipu-link": ipu_link, "gw-link": _PCIE4, "host": _PCIE4, "streaming memory": _PCIE4}


MK1 = Chip(
    name="Mk1 (GC2)",
    tiles=1216,
    tile_bytes=256 * 1024,
    clock_hz=1.6e9,  # Derived from the peak rate.
    float32_flops=31.1e12,
    float16_flops=124.5e12,
    float8_flops=124.5e12,  # Only the C600 computes in float8. The others would widen it.
    memory_rate=45e12,
    link_rates=_card_links(55e9),
    streaming_bytes=0,
    sources=("citadel", "hanlon"),
)
MK2 = Chip(
    name="Mk2 (GC200)",
    tiles=1472,
    tile_bytes=624 * 1024,
    clock_hz=1.33e9,
    float32_flops=62.5e12,  # Derived, here and below: a quarter of float16.
    float16_flops=250e12,
    float8_flops=250e12,
    memory_rate=47.5e12,
    link_rates={"ipu-link": _IPU_LINK, "gw-link": _GW_LINK, "host": 5.5e9, "streaming memory": _IPU_LINK / 3},
    streaming_bytes=260 * 10**9 // 4,
    sources=("gc200", "guide", "bow", "toolkit", "gateway", "addons"),
)
BOW = replace(
    MK2,
    name="Bow",
    clock_hz=1.85e9,
    float32_flops=87.5e12,
    float16_flops=350e12,
    float8_flops=350e12,
    memory_rate=65e12,  # Derived from the clock.
    streaming_bytes=256 * 10**9 // 4,
    sources=("bow", "toolkit", "gateway", "addons"),
)
C600 = replace(
    MK2,
    name="C600",
    clock_hz=1.5e9,  # Derived from the peak rate.
    float32_flops=70e12,
    float16_flops=280e12,
    float8_flops=560e12,
    memory_rate=53.5e12,  # Derived from the clock.
    link_rates=_card_links(1e12 / 8 / 2),
    streaming_bytes=0,
    sources=("c600",),
)

ARCHITECTURES = {"ipu1": MK1, "ipu2": BOW, "ipu21": C600}
"""The chip for each of Poplar's architecture names. Mk2 and Bow share one, and have the same memory."""

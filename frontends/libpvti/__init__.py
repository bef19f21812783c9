"""Marks in a host program. With PVTI_OPTIONS='{"enable": "true"}' they go into a trace that Perfetto opens."""

from __future__ import annotations

import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from libpvti import _file


@dataclass
class TraceChannel:
    """A named group of marks, which can be turned off."""

    name: str
    enabled: bool = True


traceDrivers, tracePoplar, traceFramework = map(TraceChannel, ("Drivers", "Poplar", "Framework"))


def createTraceChannel(name: str) -> TraceChannel:
    """Return a new channel, which is on."""
    return TraceChannel(name)


def enableTraceChannel(channel: TraceChannel) -> None:
    """Record the channel's marks again."""
    channel.enabled = True


def disableTraceChannel(channel: TraceChannel) -> None:
    """Drop the channel's marks from now on."""
    channel.enabled = False


def checkTraceChannel(channel: TraceChannel) -> bool:
    """Tell whether the channel's marks are being recorded."""
    return channel.enabled and _file.directory() is not None


def closeTrace() -> None:
    """Finish the trace file. A later mark starts a new one."""
    _file.close()


def setCurrentThreadName(name: str) -> None:
    """Name this thread's track."""
    _file.record("M", "thread_name", args={"name": name})


def createJsonMetadata(json: str) -> str:
    """Return metadata for a mark, which the trace holds as text."""
    return json


class Tracepoint:
    """A context that marks a region of this thread's time."""

    def __init__(self, channel: TraceChannel, label: str, metadata: str | None = None) -> None:
        self._channel, self._label, self._metadata = channel, label, metadata
        self._began: list[bool] = []

    def __enter__(self) -> Tracepoint:
        self._began.append(self._channel.enabled)
        self.begin(self._channel, self._label, self._metadata)
        return self

    def __exit__(self, *error: object) -> None:
        if self._began.pop():  # The channel may have been turned on or off inside the region.
            _file.record("E", self._label, cat=self._channel.name)

    @staticmethod
    def begin(channel: TraceChannel, label: str, metadata: str | None = None) -> None:
        """Start a region, which `end` must close on the same thread."""
        _mark("B", channel, label, metadata)

    @staticmethod
    def end(channel: TraceChannel, label: str, metadata: str | None = None) -> None:
        """Close the region that `begin` started."""
        _mark("E", channel, label, metadata)

    @staticmethod
    def event(channel: TraceChannel, label: str, metadata: str | None = None) -> None:
        """Mark this moment."""
        _mark("i", channel, label, metadata)


def instrument_fn(channel: TraceChannel) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that marks each call of a function as a region."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with Tracepoint(channel, function.__name__):
                return function(*args, **kwargs)

        return traced

    return decorate


def instrument(obj: Any, methods: Iterable[str], channel: TraceChannel) -> None:
    """Mark each call of these methods of `obj` as a region."""
    for method in methods:
        setattr(obj, method, instrument_fn(channel)(getattr(obj, method)))


class Graph:
    """Series of numbers over time, which the trace holds as counters."""

    def __init__(self, name: str, unit: str = "") -> None:
        self._title = f"{name} ({unit})" if unit else name

    def addSeries(self, name: str) -> Series:
        """Return a new line of the graph."""
        return Series(self._title, name)


@dataclass(frozen=True)
class Series:
    """One line of a `Graph`."""

    graph: str
    name: str

    def add(self, value: float) -> None:
        """Record the value at this moment. JSON has no NaN or infinity, so those become marks."""
        if math.isfinite(number := float(value)):
            _file.record("C", self.graph, args={self.name: number})
        else:
            _file.record("i", f"{self.graph} {self.name} is {number}")


class HeatmapDouble:
    """A histogram over time, which the trace holds as one counter for each bin."""

    def __init__(self, name: str, binEdges: Iterable[float], unit: str = "") -> None:
        self._title = f"{name} ({unit})" if unit else name
        self._edges = sorted(set(map(float, binEdges)))

    def add(self, values: Iterable[float]) -> None:
        """Record how many of `values` lie in each bin, and below and above them all. NaNs are not counted."""
        if _file.directory():
            bins = [f"[{low}, {high})" for low, high in pairwise([-math.inf, *self._edges, math.inf])]
            counts = dict.fromkeys(bins, 0)
            for value in values:
                counts[bins[bisect_right(self._edges, value)]] += not math.isnan(value)
            _file.record("C", self._title, args=counts)


def _mark(phase: str, channel: TraceChannel, label: str, metadata: str | None) -> None:
    if channel.enabled:
        _file.record(phase, label, cat=channel.name, args={} if metadata is None else {"metadata": str(metadata)})

"""Session options that contradict each other, or ask for what only Poplar can do."""

from __future__ import annotations

import logging

from ipusim.errors import popart_exception, poplar_exception
from popart.options import SessionOptions
from poprep_collectives.settings import POPART_DOT_CHECKS

_log = logging.getLogger("popart.session")

_ENGINE_OPTION_FAMILIES = frozenset(
    {"autoReport", "debug", "exchange", "opt", "prng", "profiler", "remoteBuffer", "streamCallbacks", "target"}
)
_POPLAR_FILES = (
    "dotChecks",
    "exportPoplarComputationGraph",
    "exportPoplarVertexGraph",
    "serializedPoprithmsShiftGraphsDir",
)


def check_options(options: SessionOptions) -> None:
    """Raise the errors that PopART raises when a session is created, and warn of files that are not written."""
    _check_replication(options)
    _check_partials("partialsTypeMatMuls", options.partialsTypeMatMuls)
    for name in ("convolutionOptions", "lstmOptions", "matmulOptions"):
        _check_partials(f"{name}['partialsType']", getattr(options, name).get("partialsType", ""))
    depths = {"defaultBufferingDepth": options.defaultBufferingDepth, **options.bufferingDepthMap}
    for name, depth in depths.items():
        if depth < 1:
            raise popart_exception(f"Unable to support a buffering depth of {depth} for '{name}'. Use 1 or more.")
    for name in _POPLAR_FILES:
        if getattr(options, name) or (name == "dotChecks" and POPART_DOT_CHECKS.text):
            _log.warning(f"{name} asks for files about Poplar's compilation, which poprep does not write.")


def check_engine_options(options: SessionOptions) -> None:
    """Raise the errors that Poplar raises in `prepareDevice`."""
    for name in options.engineOptions:
        family, _, rest = name.partition(".")
        if family not in _ENGINE_OPTION_FAMILIES or not rest:
            families = ", ".join(f"{family}.*" for family in sorted(_ENGINE_OPTION_FAMILIES))
            raise poplar_exception(f"The engine options are {families}. Unrecognised option '{name}'")


def _check_replication(options: SessionOptions) -> None:
    count, total = options.replicatedGraphCount, options.globalReplicationFactor
    if count > 1 and not options.enableReplicatedGraphs:
        raise popart_exception(
            f"enableReplicatedGraphs is false, but replicatedGraphCount > 1 (it is {count}). "
            "Either enable replicated graphs, or set the replicated graph count to 1"
        )
    if options.enableDistributedReplicatedGraphs and options.enableReplicatedGraphs and count == 1 and total > 1:
        raise popart_exception(
            "Local replicated graphs enabled but replication factor is 1. "
            "Set enableReplicatedGraphs to False for one replica in each instance."
        )


def _check_partials(option: str, value: str) -> None:
    if value.lower() not in ("", "half", "float"):
        raise popart_exception(f"Bad {option} '{value}'. Use 'half' or 'float'.")

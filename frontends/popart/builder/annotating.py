"""The Builder's annotations: placement, recomputation and hints, for one node or for all that a block adds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ipusim.types import check
from popart.builder.attributes import NodeAttributes, Outputs
from popart.builder.methods import integer
from popart.builder.scopes import AttributeContextManager, KeyValueContextManager, NameContextManager, Scopes
from popart.enums import RecomputeType
from poprep.onnx import marks

_SERIALISATION_MODES = ("input_channels", "reducing_dim", "output_channels", "none")


class Annotating(NodeAttributes):
    """The part of `Builder` that places ops and records hints. An op is named by the id of its output."""

    _scopes: Scopes

    def virtualGraph(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Place ops on one IPU of each replica, numbered from 0. Needs `VirtualGraphMode.Manual`.

        `virtualGraph(output, 1)` places one op, and `with builder.virtualGraph(1):` all that the block adds.
        """
        return self._annotate(marks.VIRTUAL_GRAPH, nodeOutputNames, value, integer, 0)

    def pipelineStage(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Put ops in a pipeline stage, either one op or a block as with `virtualGraph`. Needs `enablePipelining`."""
        return self._annotate(marks.PIPELINE_STAGE, nodeOutputNames, value, integer, 0)

    def executionPhase(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Put ops in an execution phase, either one op or a block as with `virtualGraph`."""
        return self._annotate(marks.EXECUTION_PHASE, nodeOutputNames, value, integer, 0)

    def recomputeOutput(self, nodeOutputNames: Any = None, value: RecomputeType | None = None) -> Any:
        """Give one op, or a block as with `virtualGraph`, a RecomputeType: keep its outputs or compute them again."""
        return self._annotate(marks.RECOMPUTE, nodeOutputNames, value, integer, RecomputeType.Undefined)

    def outputTensorLocation(self, nodeOutputNames: Any = None, value: Any = None) -> Any:
        """Give the outputs of one op, or of a block as with `virtualGraph`, a TensorLocation. It shows in reports."""
        return self._annotate(marks.OUTPUT_LOCATION, nodeOutputNames, value, _location_numbers, None)

    def commGroup(self, type: Any = 0, groupSize: int = 0) -> AttributeContextManager:
        """Return a context manager whose collectives act within groups of this CommGroupType and size."""
        return AttributeContextManager(self._scopes, marks.COMM_GROUP, [integer(type), integer(groupSize)])

    def schedulePriority(self, value: float) -> AttributeContextManager:
        """Return a context manager that gives its ops a scheduling priority. It is only recorded."""
        return AttributeContextManager(self._scopes, marks.SCHEDULE_PRIORITY, float(value))

    def outlineAttributes(self, attributes: Mapping[str, str], /) -> KeyValueContextManager:
        """Return a context manager that gives its ops hints for PopART's outlining. They are only recorded."""
        pairs = [str(text) for pair in attributes.items() for text in pair]
        return KeyValueContextManager(self._scopes, "__outline_attribute", pairs)

    def nameScope(self, name: str) -> NameContextManager:
        """Return a context manager that puts `name/` before the ids of the tensors added in it. Scopes nest."""
        return NameContextManager(self._scopes, name)

    def getNameScope(self, name: str = "") -> str:
        """Return `name` with the open name scopes before it."""
        return "/".join([*self._scopes.names, name])

    def hasVirtualGraph(self) -> bool:
        """Tell whether a `virtualGraph` block is open."""
        return marks.VIRTUAL_GRAPH in self._scopes.attributes

    def hasPipelineStage(self) -> bool:
        """Tell whether a `pipelineStage` block is open."""
        return marks.PIPELINE_STAGE in self._scopes.attributes

    def hasExecutionPhase(self) -> bool:
        """Tell whether an `executionPhase` block is open."""
        return marks.EXECUTION_PHASE in self._scopes.attributes

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """Return the IPU of the op with these outputs, or else of the open block. Raise popart_exception if none."""
        if nodeOutputNames is not None:
            return self.getInt64NodeAttribute(marks.VIRTUAL_GRAPH, nodeOutputNames)
        return self._in_scope(marks.VIRTUAL_GRAPH, "Virtual graph")

    def getPipelineStage(self) -> int:
        """Return the stage of the innermost `pipelineStage` block. Raise popart_exception outside one."""
        return self._in_scope(marks.PIPELINE_STAGE, "Pipeline stage")

    def getExecutionPhase(self) -> int:
        """Return the phase of the innermost `executionPhase` block. Raise popart_exception outside one."""
        return self._in_scope(marks.EXECUTION_PHASE, "Execution phase")

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Outputs = (),
        value: RecomputeType = RecomputeType.Recompute,
        nodeOutputNames: Outputs = (),
    ) -> None:
        """Mark an op's outputs to be computed again for the backward pass, or with `Checkpoint` to be kept."""
        self._set(marks.RECOMPUTE, integer(value), nodeOutputName or nodeOutputNames)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs = (), nodeOutputNames: Outputs = ()) -> bool:
        """Tell whether the op is marked `Recompute`. Raise popart_exception if it has no mark."""
        mark = self.getInt64NodeAttribute(marks.RECOMPUTE, nodeOutputName or nodeOutputNames)
        return mark == RecomputeType.Recompute.value

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        """Record the type of a product's partial sums, "FLOAT" or "HALF". poprep always sums in float32."""
        self._check_op_type(nodeOutputName, "setPartialsType", "Conv", "ConvTranspose", "MatMul", "Gemm")
        self._set(marks.PARTIALS_TYPE, partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        """Return what `setPartialsType` recorded for the op, or "FLOAT"."""
        if not self.nodeHasAttribute(marks.PARTIALS_TYPE, nodeOutputName):
            return "FLOAT"
        return self.getStringNodeAttribute(marks.PARTIALS_TYPE, nodeOutputName)

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs = (), availableMemoryProportion: float = 0.0, nodeOutputNames: Outputs = ()
    ) -> None:
        """Record the share of tile memory, above 0 and at most 1, that Poplar may use for the op's temporaries."""
        proportion = float(availableMemoryProportion)
        check(0 < proportion <= 1, f"availableMemoryProportion must be in (0,1], but it is {proportion}.")
        self._set(marks.MEMORY_PROPORTION, proportion, nodeOutputName or nodeOutputNames)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: bool) -> None:
        """Record whether Poplar should vary the tiles that a convolution starts on."""
        self._check_op_type(nodeOutputName, "setEnableConvDithering", "Conv", "ConvTranspose")
        check(enableConvDithering in (0, 1), f"enableConvDithering must be a bool value, not {enableConvDithering!r}.")
        self._set("__enable_conv_dithering", int(enableConvDithering), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Record that Poplar should run a matmul in `factor` pieces. poprep computes it whole.

        `mode` is "input_channels", "reducing_dim", "output_channels" or "none".
        """
        check(
            mode in _SERIALISATION_MODES,
            f"Unsupported mat mul serialization mode '{mode}'. Supported modes are "
            f"{', '.join(map(repr, _SERIALISATION_MODES[:-1]))} or 'none'.",
        )
        for name, value in {"mode": mode, "factor": integer(factor), "precision": int(keep_precision)}.items():
            self._set(f"__serialize_matmul_{name}", value, nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: str, prefs: Mapping[str, float]) -> None:
        """Record the priorities of an op's in-place variants, by their names."""
        self._set("__inplace_op_names", list(prefs), nodeOutputName)
        self._set("__inplace_op_priorities", [float(priority) for priority in prefs.values()], nodeOutputName)

    def excludePatterns(self, nodeOutputName: str, patternNames: Iterable[str]) -> None:
        """Record rewrites that must leave the op alone. A session refuses names that `Patterns` does not know."""
        self._set("__exclude_patterns", list(patternNames), nodeOutputName)

    def _annotate(
        self, name: str, outputs: Any, value: Any, encode: Any, default: Any
    ) -> AttributeContextManager | None:
        if isinstance(outputs, str | set | frozenset | list | tuple):
            self._set(name, encode(default if value is None else value), outputs)
            return None
        given = next((x for x in (outputs, value) if x is not None), default)
        return AttributeContextManager(self._scopes, name, encode(given))

    def _in_scope(self, name: str, what: str) -> int:
        check(name in self._scopes.attributes, f"{what} not set in current scope.")
        return self._scopes.attributes[name]

    def _check_op_type(self, output: str, method: str, *op_types: str) -> None:
        actual = self._node(output).op_type
        check(actual in op_types, f"Builder::{method} should only be called on {', '.join(op_types)}, not on {actual}.")


def _location_numbers(location: Any) -> list[int]:
    if location is None:
        return [0] * 6
    fields = [location.storage, location.loadTileSet, location.storageTileSet, location.replicatedTensorSharding]
    return list(map(integer, [*fields, location.shardingDomain.type, location.shardingDomain.replicaGroupSize]))

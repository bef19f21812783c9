"""`Builder.aiGraphcore`: the ops that PopART adds to ONNX. Each attribute has its parameter's name."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Any

from ipusim.types import check
from popart.builder.methods import (
    CONTEXT,
    INPUTS,
    Kind,
    ListOf,
    Method,
    Opset,
    Parameter,
    Request,
    graph,
    integer,
    integers,
    real,
    reals,
    string,
    strings,
)
from popart.enums import DataType, InitType, ReductionType, ScatterReduction
from poprep.onnx.marks import COMM_GROUP
from poprep.onnx.registry import GRAPHCORE
from poprep.onnx.tensors import static_type

if TYPE_CHECKING:
    from popart.builder.builder import Builder

_KIND_OF_DEFAULT: dict[type, Kind] = {int: integer, bool: integer, float: real, str: string}


def _member(enum: type[Enum]) -> Kind:
    def name(value: Any) -> str:
        member = enum(value)
        return "None" if member is ReductionType.NoReduction else member.name

    return name


def _parameter(spec: Any) -> Parameter:
    """A kind stands for a required parameter, and a default for an optional one of its own kind."""
    if isinstance(spec, Parameter):
        return spec
    if isinstance(spec, Enum):
        return Parameter(_member(type(spec)), spec)
    return Parameter(spec) if callable(spec) else Parameter(_KIND_OF_DEFAULT[type(spec)], spec)


def _op(op_type: str, outputs: int = 1, /, **specs: Any) -> Method:
    parameters = INPUTS | {name: _parameter(spec) for name, spec in specs.items()}
    if not any(parameter is CONTEXT for parameter in parameters.values()):
        parameters["debugContext"] = CONTEXT
    return Method(op_type, parameters, outputs, returns_list=outputs > 1 or "num_outputs" in specs)


def _operator_name(operator: Any) -> str:
    if not isinstance(operator, Enum):
        raise TypeError(f"{operator!r} is not a CollectiveOperator")
    return operator.name


def _group_numbers(group: Any) -> list[int]:
    if not hasattr(group, "replicaGroupSize"):
        raise TypeError(f"{group!r} is not a CommGroup")
    return [group.type.value, group.replicaGroupSize]


def _name_group(builder: Builder, request: Request) -> None:
    if "commGroup" in request.attributes:
        request.attributes[COMM_GROUP] = request.attributes.pop("commGroup")


def _collective(op_type: str) -> Method:
    method = _op(op_type, collectiveOperator=Parameter(_operator_name, None), commGroup=Parameter(_group_numbers, None))
    return replace(method, prepare=_name_group)


def _check_call(builder: Builder, request: Request) -> None:
    callee = request.attributes["callee"]
    counts = {"inputs": (len(request.inputs), callee.input), "outputs": (request.output_count, callee.output)}
    for what, (given, declared) in counts.items():
        check(
            given == len(declared),
            f"For CallOp '{request.context._name}', number of {what} ({given}) does not match that of the callee "
            f"subgraph ({len(declared)})",
        )


def _sort_init_arguments(builder: Builder, request: Request) -> None:
    """`batch_axis` may be left out, and then the name takes its place."""
    if not isinstance(request.attributes.get("batch_axis", 0), int):
        request.context = CONTEXT.kind(request.attributes.pop("batch_axis"))


def _flatten_convolutions(builder: Builder, request: Request) -> None:
    """Give each convolution three inputs, with "" for a missing bias, and join the lists of its parameters."""
    convolutions, attributes = request.inputs, request.attributes
    for inputs in convolutions:
        check(len(inputs) >= 2, "Each convolution of the MultiConvOp must have at least two inputs - data and weights")
        check(
            len(inputs) <= 3,
            "Each convolution of the MultiConvOp can have at most three inputs - data, weights, and bias",
        )
    for name, sets in list(attributes.items()):
        if not isinstance(sets, list):
            continue
        check(
            len(sets) == len(convolutions),
            f"For MultiConvOp, number of {name} parameter sets ({len(sets)}) does not match the number of input sets "
            f"({len(convolutions)})",
        )
        if isinstance(sets[0], list):
            for values, inputs in zip(sets, convolutions):
                _check_window_length(builder, name, values, inputs[0])
            attributes[name] = list(itertools.chain(*sets))
    request.inputs = [name for inputs in convolutions for name in [*inputs, ""][:3]]
    request.output_count = attributes["numConvs"] = len(convolutions)


def _check_window_length(builder: Builder, name: str, values: list[int], data: str) -> None:
    if not (type := static_type(builder._type_of(data))):
        return
    spatial = type.rank - 2
    if name in ("pads", "outPads"):
        message = f"Padding vector (length {len(values)}) does not have 2 values for each spatial dimension {spatial}"
        check(len(values) == 2 * spatial, message)
    else:
        message = f"Length of {name} vector {len(values)} != number of spatial dimensions {spatial}"
        check(len(values) == spatial, message)


_MEAN, _SUM = ReductionType.Mean, ScatterReduction.Sum
_PER_CONVOLUTION = Parameter(ListOf(integers), [])
_NO_ATTRIBUTES = """Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor CopyVarUpdate Detach Expm1 Fmod Gelu
    GeluErf Log1p NearbyInt Nop Remainder Round SplineWeighting Swish"""

_METHODS = {op_type.lower(): _op(op_type) for op_type in _NO_ATTRIBUTES.split()} | {
    "abort": _op("Abort", 0, args=Parameter(strings, [])),
    "batchnormalization": _op("BatchNormalization", num_outputs=integer, epsilon=1e-5, momentum=0.9),
    "bucketize": _op("Bucketize", right=0),
    "call": replace(_op("Call", num_outputs=integer, callee=graph, debugName=CONTEXT), prepare=_check_call),
    "ctcbeamsearchdecoder": _op("CtcBeamSearchDecoder", 3, blank=0, beam_width=100, top_paths=1, debug_context=CONTEXT),
    "ctcloss": _op("Ctc", reduction=_MEAN, blank=0, outDataType="UNDEFINED", zeroInfinity=False),
    "depthtospace": _op("DepthToSpace", blocksize=integer, mode=string),
    "dynamicadd": _op("DynamicAdd", axes=integers, sizes=integers),
    "dynamicslice": _op("DynamicSlice", axes=integers, sizes=integers, noOverlap=0),
    "dynamicupdate": _op("DynamicUpdate", axes=integers, sizes=integers, noOverlap=0),
    "dynamiczero": _op("DynamicZero", axes=integers, sizes=integers),
    "groupedgather": _op("GroupedGather", axis=0, group_size=1),
    "groupedscatterreduce": _op(
        "ScatterReduce", axis_size=integer, axis=-1, reduction=_SUM, group_size=1, enable_index_broadcast=1
    ),
    "groupnormalization": _op("GroupNormalization", 3, num_groups=integer, epsilon=1e-5),
    "identityloss": _op("IdentityLoss", reduction=_MEAN),
    "incrementmod": _op("IncrementMod", increment=real, modulus=real),
    "init": Method(
        "Init",
        {
            "shape": Parameter(integers),
            "data_type": Parameter(_member(DataType)),
            "init_type": Parameter(_member(InitType)),
            "batch_axis": Parameter(lambda axis: integer(axis) if hasattr(axis, "__index__") else axis, None),
            "debugContext": CONTEXT,
        },
        prepare=_sort_init_arguments,
    ),
    "l1loss": _op("L1", **{"lambda": real}, reduction=_MEAN),
    "lstm": _op("LSTM", 2, outputFullSequence=1),
    "multiconv": replace(
        _op(
            "MultiConv",
            args=ListOf(strings),
            **dict.fromkeys(["dilations", "inDilations", "pads", "outPads", "strides"], _PER_CONVOLUTION),
            availableMemoryProportions=Parameter(reals, []),
            partialsTypes=Parameter(strings, []),
            planType=Parameter(string, None),
            perConvReservedTiles=Parameter(integer, None),
            cycleBackOff=Parameter(real, None),
            enableConvDithering=Parameter(integers, []),
        ),
        returns_list=True,
        prepare=_flatten_convolutions,
    ),
    "nllloss": _op("Nll", reduction=_MEAN, ignoreIndex=Parameter(integer, None), inputIsLogProbability=False),
    "normalize_image": _op("NormalizeImage", scale=1.0),
    "packedDataBlock": _op(
        "PackedDataBlock",
        maxSequenceLengths=integers,
        resultSize=integer,
        callbackBatchSize=integer,
        callback=graph,
        debugName=CONTEXT,
    ),
    "printtensor": _op(
        "PrintTensor",
        print_gradient=1,
        debugContext=CONTEXT,
        title="",
        summariseThreshold=1000,
        edgeItems=3,
        maxLineWidth=75,
        digits=8,
        floatFormat=0,
        separator=" ",
        openBracket="[",
        closeBracket="]",
    ),
    "reducemedian": _op("ReduceMedian", 2, axes=Parameter(integers, None), keepdims=1),
    "replicatedallreduce": _collective("ReplicatedAllReduce"),
    "replicatedreducescatter": _collective("ReplicatedReduceScatter"),
    "reshape": _op("Reshape", args=lambda name: [string(name)], shape=integers),
    "reverse": _op("Reverse", dimensions=integers),
    "scale": _op("Scale", scale=real),
    "scaledadd": _op("ScaledAdd", scale0=1.0, scale1=1.0),
    "scatterreduce": _op("ScatterReduce", axis_size=integer, axis=-1, reduction=_SUM, enable_index_broadcast=1),
    "sequenceslice": _op("SequenceSlice", zeroUnused=0),
    "shapeddropout": _op("ShapedDropout", shape=integers, ratio=0.5),
    "slice": _op("Slice", ends=integers, starts=integers, axes=integers),
    "sort": _op("Sort", 2, axis=-1, descending=0, stable=0),
    "splinebasis": _op("SplineBasis", 2, degree=integer),
    "subsample": _op("Subsample", strides=integers),
    "tensorremap": _op("TensorRemap", remap_type=0, debugPrefix=CONTEXT),
}


class AiGraphcoreOpset1(Opset):
    """PopART's own ops, such as losses and collectives. `dir()` lists them, and `help()` on one gives its arguments."""

    version = 1
    _domain = GRAPHCORE

    @classmethod
    def _methods(cls) -> Mapping[str, Method]:
        return _METHODS

    def __str__(self) -> str:
        return f"AiGraphcore{self.version}"

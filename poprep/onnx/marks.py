"""What PopART adds to an ONNX model: node attributes for placement, and metadata for inputs and variables."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import onnx

from ipusim.notes import Kind, Notes, Origin
from ipusim.site import Site
from poprep.compiler.groups import GroupRule

BUILDER = "popart.Builder"
"""The producer name of a model that a Builder began, or whose data it moved to a file."""


VIRTUAL_GRAPH = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
EXECUTION_PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
CHECKPOINT = "__checkpoint_output"
OUTPUT_LOCATION = "__output_tensor_location"
"""Storage, load tile set, storage tile set, sharding, and the sharding domain's type and size, as PopART's integers."""
COMM_GROUP = "__collectiveCommGroup"
"""The CommGroupType's integer and the group size."""
PARTIALS_TYPE = "__partials_type"
MEMORY_PROPORTION = "__available_memory_proportion"
SCHEDULE_PRIORITY = "__schedule_priority"
DEBUG_ID = "__debug_info_id"

# poprep's own, for what PyTorch does in training and ONNX cannot say.
DETACHED = "__detached"
PADDING_INDEX = "__padding_index"
TRAINING = "__training"
UNBIASED_VARIANCE = "__unbiased_running_variance"
"""A batch norm uses the statistics of its batch, and updates its running ones as PyTorch does."""

REPLICAS_KEY = "replicationFactor"
FROZEN_KEY = "frozen:"
TRAINED_KEY = "trained:"
BROADCAST_KEY = "broadcast:"
SHARING_KEY = "sharing:"

_RECOMPUTE_MARKS: dict[int, Literal["Checkpoint", "Recompute"]] = {1: "Checkpoint", 2: "Recompute", 3: "Recompute"}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(str.split("Conv ConvTranspose MultiConv MatMul Gemm Call"), "product"),
    **dict.fromkeys(str.split("Identity Nop Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat"), "view"),
    **dict.fromkeys(("Softmax", "LogSoftmax"), "softmax"),
    **dict.fromkeys(("L1", "IdentityLoss"), "loss"),
    "Nll": "likelihood",
    "BatchNormalization": "batch_norm",
}
_SOURCE_LINE = re.compile(r".+:\d+")


def metadata(model: onnx.ModelProto, prefix: str) -> dict[str, str]:
    """The entries whose keys start with `prefix`, by the rest of the key: a tensor's name."""
    return {e.key.removeprefix(prefix): e.value for e in model.metadata_props if e.key.startswith(prefix)}


def sharings(model: onnx.ModelProto) -> dict[str, GroupRule]:
    """Return the replica groups of each initializer that was given `VariableSettings`."""
    return {name: GroupRule(**json.loads(text)) for name, text in metadata(model, SHARING_KEY).items()}


def is_from_builder(node: onnx.NodeProto) -> bool:
    """Tell whether a Builder added the node, rather than an exporter."""
    return any(attribute.name == DEBUG_ID for attribute in node.attribute)


def site_of(node: onnx.NodeProto, attributes: Mapping[str, Any], caller: Site) -> Site:
    """A node of a subgraph runs where its caller does, unless it says otherwise."""
    # The Builder leaves the user's line in the doc string. Exporters leave whole stack traces there.
    source = node.doc_string if _SOURCE_LINE.fullmatch(node.doc_string) else caller.source
    return replace(
        caller,
        name=node.name,
        source=source,
        ipu=attributes.get(VIRTUAL_GRAPH, caller.ipu),
        stage=attributes.get(PIPELINE_STAGE, caller.stage),
        phase=attributes.get(EXECUTION_PHASE, caller.phase),
    ).called_from(caller)


def notes_of(attributes: Mapping[str, Any]) -> Notes:
    """The notes for each op that a node with these attributes becomes."""
    notes: Notes = {}
    if mark := _RECOMPUTE_MARKS.get(attributes.get(RECOMPUTE, 0)):
        notes["recompute"] = mark
    if attributes.get(CHECKPOINT):
        notes["checkpoint"] = True
    if location := attributes.get(OUTPUT_LOCATION):
        notes["location"] = (bool(location[0]), bool(location[3]))
    return notes


def origin_of(node: onnx.NodeProto) -> Origin:
    """The origin of each op that the node becomes."""
    kind = _KINDS.get(node.op_type, "norm" if node.op_type.endswith("Normalization") else "other")
    return Origin(node.op_type, kind, tuple(node.input), tuple(node.output))

"""Which initializers learn. PopART trains them all, but an exporter also stores buffers and constants that way."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Literal

import onnx

from poprep.onnx.marks import FROZEN_KEY, TRAINED_KEY, is_from_builder, metadata
from poprep.onnx.pytorch_notes import Export, is_exported, rules_of
from poprep.onnx.structure import all_nodes

Role = Literal["constant", "buffer"]
"""A buffer is a variable that gets no gradient: checkpoints hold it, and the host or a batch norm may write to it."""

_MODULE_PATH = re.compile(r"\w+(\.\w+)+")


def untrained(model: onnx.ModelProto) -> dict[str, Role]:
    """The initializers that do not learn. The user's choices come before what the model itself shows."""
    roles = untrained_by_default(model)
    for name, is_trained in metadata(model, TRAINED_KEY).items():
        if is_trained == "1":
            roles.pop(name, None)
        else:
            roles.setdefault(name, "buffer")
    return roles | dict.fromkeys(metadata(model, FROZEN_KEY), "constant")


def untrained_by_default(model: onnx.ModelProto) -> dict[str, Role]:
    """The initializers that were not parameters to the model's author."""
    graph = model.graph
    names, export = [tensor.name for tensor in graph.initializer], Export(graph)
    readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in (node for node in all_nodes(graph.node) if not is_from_builder(node)):  # Those keep PopART's rule.
        for name in node.input:
            readers[name].append(node)
    if export.kinds:
        return {name: role for name in names if (role := _role(name, readers[name], export))}
    # The TorchScript exporter leaves no notes, but names a parameter by its place in the module.
    named = {name for name in names if model.producer_name == "pytorch" and _MODULE_PATH.fullmatch(name)}
    return {name: "constant" for name in names if name not in named and _is_exponent(name, readers)}


def _role(name: str, readers: list[onnx.NodeProto], export: Export) -> Role | None:
    if export.parameters_in(name):
        return None
    if export.kinds.get(name) == "BUFFER":
        return "buffer"
    if name not in export.kinds and name not in export.sources:
        added_later = not any(map(is_exported, readers)) and not re.fullmatch(r"val_\d+", name)
        if added_later or any("FuseBatchNorm" in rules_of(node) for node in readers):
            return None
    is_statistic = any(node.op_type == "BatchNormalization" and name in node.input[3:] for node in readers)
    return "buffer" if is_statistic else "constant"


def _is_exponent(name: str, readers: defaultdict[str, list[onnx.NodeProto]]) -> bool:
    for node in readers[name]:
        if node.op_type == "Pow" and name in node.input[1:]:
            return True
        if node.op_type in ("Cast", "CastLike") and node.input[0] == name and _is_exponent(node.output[0], readers):
            return True
    return False

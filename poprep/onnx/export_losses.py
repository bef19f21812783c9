"""Refusing to train an export of PyTorch that shows it has lost part of its module."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from ipusim.errors import popart_exception
from poprep.onnx.marks import TRAINED_KEY, is_from_builder, metadata
from poprep.onnx.pytorch_notes import Export, attention_drops, call_of, rules_of
from poprep.onnx.structure import all_nodes, sorted_nodes

_REARRANGEMENT = re.compile(r"(val|t|numpy_t|permute|transpose|view|reshape|_unsafe_view|(un)?squeeze|alias)(_\d+)?")
"""The optimiser names a result after the call that made it, or `val` for a step within a call."""


def check_export(model: onnx.ModelProto, trained: Mapping[str, np.ndarray]) -> None:
    """Raise popart_exception at the first loss. `trained` holds the initializers that learn."""
    nodes, export = [node for node in all_nodes(model.graph.node) if not is_from_builder(node)], Export(model.graph)
    if export.kinds:
        losses, options = _of_dynamo(model, nodes, export, trained), "optimize=False"
    elif model.producer_name == "pytorch":
        losses = _of_torchscript(nodes, trained)
        options = "training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False"
    else:
        return
    for loss in losses:
        raise popart_exception(
            f"This export would not train as its module does: {loss}. Train the module itself with "
            f"poptorch.trainingModel, or export it with {options}."
        )
    if written := [name for name in export.mutated if not name.endswith(("_mean", "_var", "num_batches_tracked"))]:
        raise popart_exception(
            f"The module writes to its buffer '{written[0]}', but no export does. Train it with poptorch.trainingModel."
        )


def _of_dynamo(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], export: Export, trained: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """All these are the work of the exporter's optimiser."""
    stored = {tensor.name: export.parameters_in(tensor.name) for tensor in model.graph.initializer}
    copies = Counter(parameter for parameters in stored.values() for parameter in parameters)
    for name, parameter in ((key, source) for key in trained for source in stored[key]):
        if copies[parameter] > 1:
            yield f"it holds several copies of the tied weights '{parameter}'"
        if not all(map(_REARRANGEMENT.fullmatch, {name, *export.sources.get(name, ())} - {parameter})):
            yield f"it holds only what was computed from '{parameter}'"
    present, learning = {name for node in nodes for name in node.output}, set(trained)
    dropping = [call_of(node) for node in nodes if node.op_type == "Dropout"]
    for node in all_nodes(sorted_nodes(model.graph.node)):
        if "FuseBatchNorm" in rules_of(node) and trained.keys() & node.input[1:]:
            yield f"a batch norm was merged into '{node.input[1]}'"
        if attention_drops(node) and call_of(node) not in dropping:
            yield f"the attention's dropout at '{node.name}' was removed"
        if node.op_type not in ("Shape", "Size") and not learning.isdisjoint(node.input):
            learning.update(node.output)
            if any(re.fullmatch(r"%detach(_\d+)?", x) and x[1:] not in present for x in call_of(node)[1]):
                yield f"the detach() before '{node.name}' was removed"
    # Without the optimiser, a parameter is absent only if it is unused, or is another name for a tied one.
    is_optimised = export.sources or any(map(rules_of, nodes))
    read = {x for node in nodes for x in call_of(node)[1]}
    for name, kind in export.kinds.items():
        matters = not metadata(model, TRAINED_KEY) if kind == "PARAMETER" else name in export.mutated
        is_read = is_optimised or f"%{kind[0]}_{name.replace('.', '_')}".lower() in read
        if matters and is_read and name not in copies and name not in stored and "num_batches" not in name:
            yield f"'{name}' is not in it, because equal tensors are stored once and biases of zeros are dropped"


def _of_torchscript(nodes: list[onnx.NodeProto], trained: Mapping[str, np.ndarray]) -> Iterator[str]:
    """This exporter leaves no notes, but names each weight that it has computed after the op that reads it."""
    matrices = {name: x for name, x in trained.items() if x.ndim == 2 and not name.startswith("onnx::")}
    for name, value in trained.items():
        if name.startswith("onnx::Conv_"):
            yield f"a batch norm was merged into '{name}'"
        if name.startswith("onnx::MatMul_"):
            tied = (key for key, x in matrices.items() if np.array_equal(x, value.T) and x.any())
            yield from (f"it holds a second copy of the tied weights '{key}'" for key in tied)
    for node in nodes:
        if node.op_type == "BatchNormalization" and len(node.output) == 1 and node.input[1] in trained:
            yield f"the batch norm '{node.name}' has fixed statistics, which prepareNodesForTraining would mend"
        if node.op_type == "Identity" and node.input[0] in trained and re.fullmatch(r"\w+(\.\w+)+", node.output[0]):
            yield f"'{node.output[0]}' was merged with '{node.input[0]}', which is equal to it"

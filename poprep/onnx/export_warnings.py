"""Saying why an exported model will not train as the module that it came from."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import onnx

from poprep.onnx import training_mode
from poprep.onnx.marks import is_from_builder
from poprep.onnx.pytorch_notes import Export, call_of, rules_of
from poprep.onnx.structure import all_nodes, sorted_nodes, used_names

_RESTORE = "To restore that, call prepareNodesForTraining() on popart.GraphTransformer(model)."
_EXPORT_AGAIN = "Export with optimize=False."
_REARRANGEMENT = re.compile(r"(val|t|numpy_t|permute|transpose|view|reshape|_unsafe_view|(un)?squeeze|alias)(_\d+)?")
"""The optimiser names a result after the call that made it, or `val` for a step within a call."""
_MERGED_BY_TORCHSCRIPT = re.compile(r"onnx::Conv_\d+")
_LISTED = 4


def warn_of_losses(graph: onnx.GraphProto, trained: Collection[str]) -> None:
    """Log each difference that the file shows. `trained` names the initializers that learn."""
    if nodes := [node for node in all_nodes(graph.node) if not is_from_builder(node)]:
        for message in (*_of_nodes(graph, nodes, trained), *_of_initializers(graph, nodes, Export(graph))):
            logging.getLogger("popart.builder").warning(message)


def _of_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], trained: Collection[str]) -> Iterator[str]:
    learning = _downstream(graph, trained)
    if found := _names(filter(training_mode.has_fixed_statistics, nodes)):
        yield (
            f"The batch norms {found} are in inference mode, as exporters write them even after train(): they neither "
            f"use nor update the statistics of a batch. {_RESTORE}"
        )
    padded = [node for node in nodes if training_mode.lost_padding_index(node) is not None]
    if found := _listed(node.input[0] for node in padded if node.input[0] in learning):
        yield f"The export dropped the padding_idx of {found}, so that row will learn too. {_RESTORE}"
    if found := _names(node for node in nodes if training_mode.is_lost_detach(node) and node.input[0] in learning):
        yield f"The export dropped detach() at {found}, so gradients will pass there. {_RESTORE}"
    present = {name for node in nodes for name in node.output} | {tensor.name for tensor in graph.initializer}
    if found := _names(
        node
        for node in nodes
        if not learning.isdisjoint(node.input)
        and any(re.fullmatch(r"detach(_\d+)?", x) and x not in present for x in call_of(node).tensors)
    ):
        yield f"The exporter's optimiser removed detach() before {found}, so gradients will pass. {_EXPORT_AGAIN}"
    if found := _names(filter(training_mode.is_switched_off_dropout, nodes)):
        yield f"The export switched off the attention dropout at {found}. {_RESTORE}"
    attentions = {call_of(node): node for node in nodes if training_mode.is_in_attention_with_dropout(node)}
    dropping = {call_of(node) for node in nodes if node.op_type == "Dropout"}
    if found := _names(node for call, node in attentions.items() if call not in dropping):
        yield f"The exporter's optimiser removed the attention dropout at {found}. {_EXPORT_AGAIN}"


def _of_initializers(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], export: Export) -> Iterator[str]:
    stored = {tensor.name: export.parameters_in(tensor.name) for tensor in graph.initializer}
    copies = Counter(parameter for parameters in stored.values() for parameter in parameters)
    if found := _names(node for node in nodes if "FuseBatchNorm" in rules_of(node)):
        yield f"The exporter's optimiser merged batch norms into {found}, with fixed statistics. {_EXPORT_AGAIN}"
    if found := _names(
        node for node in nodes if any(map(_MERGED_BY_TORCHSCRIPT.fullmatch, stored.keys() & node.input))
    ):
        yield (
            f"The TorchScript exporter computed new weights for {found}, as it does when it merges batch norms with "
            "fixed statistics. Export with do_constant_folding=False."
        )
    if found := _listed(name for name, count in copies.items() if count > 1):
        yield f"The export holds several copies of the tied weights {found}, which will drift apart. {_EXPORT_AGAIN}"
    computed = (
        parameter
        for name, parameters in stored.items()
        for parameter in parameters
        if not all(map(_REARRANGEMENT.fullmatch, {name, *export.sources.get(name, ())} - {parameter}))
    )
    if found := _listed(computed):
        yield f"The export holds what was computed from {found}, and that will learn instead. {_EXPORT_AGAIN}"
    # Without the optimiser, a parameter is absent only if it is unused, or is another name for a tied one.
    is_optimised = export.sources or any(map(rules_of, nodes))
    read = {x for node in nodes for x in call_of(node).tensors}
    absent = [name for key, name in export.placeholders.items() if name not in copies and (is_optimised or key in read)]
    if found := _listed(absent):
        yield (
            f"The parameters {found} are not in the export, so they cannot learn on their own. Its optimiser merges "
            f"equal tensors and drops biases of zeros. {_EXPORT_AGAIN}"
        )
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    if found := _listed(name for name in export.mutated if not name.endswith(statistics)):
        yield f"The export dropped the module's writes to the buffers {found}, so they will keep their first values."


def _downstream(graph: onnx.GraphProto, names: Collection[str]) -> set[str]:
    reached = set(names)
    for node in sorted_nodes(graph.node):
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(used_names(node)):
            reached.update(name for inner in all_nodes([node]) for name in inner.output)
    return reached


def _names(nodes: Iterable[onnx.NodeProto]) -> str:
    return _listed(node.name or node.output[0] for node in nodes)


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else ""
    return ", ".join(map(repr, distinct[:_LISTED])) + more

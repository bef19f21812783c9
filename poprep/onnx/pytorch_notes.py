"""What `torch.onnx.export` notes in a model's metadata about the module that it came from."""

from __future__ import annotations

import re
from typing import Any

import onnx

from poprep.onnx.marks import DETACHED, PADDING_INDEX, TRAINING, UNBIASED_VARIANCE

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_RULES = "pkg.onnxscript.rewriter.rule_name"
_FX_NODE = "pkg.torch.onnx.fx_node"

_SIGNATURE_LINE = re.compile(r"^(\w+): (\w+) target='(.*?)'", re.MULTILINE)
_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*?),?\), kwargs = \{(.*)\}\)")


def call_of(node: onnx.NodeProto) -> tuple[str, list[str]]:
    """Return the ATen function that the node is part of, if it is known, and the text of each argument."""
    found = _CALL.search(_notes(node).get(_FX_NODE, ""))
    return (found[1], f"{found[2]}, {found[3]}".split(", ")) if found else ("", [])


def attention_drops(node: onnx.NodeProto) -> bool:
    """Tell whether the node is part of an attention that drops some of its probabilities."""
    function, arguments = call_of(node)
    shares = (re.fullmatch(r"(dropout_p: )?0\.\d*[1-9]\d*", x) for x in arguments)
    return function == "scaled_dot_product_attention" and any(shares)


def training_marks(node: onnx.NodeProto) -> dict[str, int]:
    """Return the marks that make an exported node train as its module does. The node itself describes inference."""
    function, arguments = call_of(node)
    marks = {}
    if node.op_type == "BatchNormalization" and "batch_norm" in function and "True" in arguments[5:6]:
        marks[UNBIASED_VARIANCE] = 1
    elif (node.op_type, function) == ("Gather", "embedding") and arguments[2].isdecimal():
        marks[PADDING_INDEX] = int(arguments[2])
    elif (node.op_type, function) == ("Identity", "detach"):
        marks[DETACHED] = 1
    elif node.op_type == "Dropout" and not any(node.input[2:]) and attention_drops(node):
        marks[TRAINING] = 1
    return {name: value for name, value in marks.items() if all(name != given.name for given in node.attribute)}


def rules_of(node: onnx.NodeProto) -> str:
    """The rewrites by which the exporter's optimiser made this node."""
    return _notes(node).get(_RULES, "")


def is_exported(node: onnx.NodeProto) -> bool:
    """Tell whether the node has any note of the exporter's."""
    return any(key.startswith("pkg.") for key in _notes(node))


class Export:
    """The notes on a graph's initializers. `kinds` is empty for a graph that has none."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        lines = _SIGNATURE_LINE.findall(_notes(graph).get(_SIGNATURE, ""))
        self.mutated = [name for _, kind, name in lines if kind == "BUFFER_MUTATION"]
        """The buffers that the module's forward pass writes to."""
        self.kinds = {name: kind for _, kind, name in lines if kind != "BUFFER_MUTATION"}
        """PARAMETER, BUFFER and so on, by name. Not every one of these is still an initializer."""
        self.sources: dict[str, list[str]] = {}
        """For each initializer that the optimiser computed, every tensor that went into it."""
        stored = {tensor.name for tensor in graph.initializer}
        values: list[Any] = [*graph.input, *graph.value_info, *graph.initializer]
        for name, notes in ((value.name, _notes(value)) for value in values if value.metadata_props):
            if _KIND in notes:
                self.kinds[name] = notes[_KIND]
            if _FOLDED_FROM in notes and name in stored:
                self.sources[name] = re.findall(r"'(.*?)'", notes[_FOLDED_FROM])

    def parameters_in(self, name: str) -> list[str]:
        """The parameters that an initializer is, or was computed from."""
        return [x for x in (name, *self.sources.get(name, ())) if self.kinds.get(x) == "PARAMETER"]


def _notes(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}

"""Reading what `torch.onnx.export` says in a model's metadata about the module that it came from."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import onnx

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_RULES = "pkg.onnxscript.rewriter.rule_name"
_FX_NODE = "pkg.torch.onnx.fx_node"

_SIGNATURE_LINE = re.compile(r"^(\w+): (\w+) target='(.*?)'", re.MULTILINE)
_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*?),?\), kwargs = \{(.*)\}\)")


@dataclass(frozen=True)
class TorchCall:
    """The call of PyTorch that a node is part of. Arguments are text, and those that are tensors start with `%`."""

    function: str = ""
    arguments: tuple[str, ...] = ()
    keywords: str = ""

    def argument(self, position: int, name: str) -> str | None:
        """Return the argument's text, or None if it was left out. `position` is wrong if a list precedes it."""
        if position < len(self.arguments):
            return self.arguments[position]
        found = re.search(rf"\b{name}: ([^,]+)", self.keywords)
        return found[1] if found else None

    @property
    def tensors(self) -> list[str]:
        """The names that the tensors among the arguments had in PyTorch's graph."""
        return re.findall(r"%(\w+)", " ".join([*self.arguments, self.keywords]))


def call_of(node: onnx.NodeProto) -> TorchCall:
    """Return the PyTorch call that the node came from, or an empty one if the exporter did not record it."""
    found = _CALL.search(_notes(node).get(_FX_NODE, ""))
    return TorchCall(found[1], tuple(found[2].split(", ")), found[3]) if found else TorchCall()


def rules_of(node: onnx.NodeProto) -> str:
    """The rewrites by which the exporter's optimiser made this node."""
    return _notes(node).get(_RULES, "")


def is_exported(node: onnx.NodeProto) -> bool:
    """Tell whether the node has any note of the exporter's."""
    return any(key.startswith("pkg.") for key in _notes(node))


class Export:
    """The notes on a graph's initializers. It is false for a graph that has none."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        lines = _SIGNATURE_LINE.findall(_notes(graph).get(_SIGNATURE, ""))
        self.placeholders = {key: name for key, kind, name in lines if kind == "PARAMETER"}
        """Each parameter's name in the module, by its name in a `TorchCall`."""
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

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def parameters_in(self, name: str) -> list[str]:
        """The parameters that an initializer is, or was computed from."""
        return [x for x in (name, *self.sources.get(name, ())) if self.kinds.get(x) == "PARAMETER"]


def _notes(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}

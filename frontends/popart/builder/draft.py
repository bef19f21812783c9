"""A model under construction: what a Builder shares with those of its subgraphs."""

from __future__ import annotations

import itertools

import onnx

from popart.builder.opsets import defaultAiOnnxOpset
from poprep.onnx.files import ModelSource, read_model
from poprep.onnx.inference import TypeInference
from poprep.onnx.marks import BUILDER, metadata
from poprep.onnx.model import OPSETS, opsets_of
from poprep.onnx.registry import ONNX
from poprep.onnx.structure import all_graphs, defined_names


class Draft:
    """The model, its opsets, the names in use and the types inferred so far."""

    def __init__(self, source: ModelSource | None) -> None:
        self.proto = _empty_model() if source is None else read_model(source)
        self.opsets = opsets_of(self.proto)
        self.metadata = metadata(self.proto, "")
        self.inference = TypeInference(self.opsets)
        self.serials = itertools.count(1)
        self._names = set().union(*map(defined_names, all_graphs(self.proto.graph)))
        self._suffixes: dict[str, int] = {}

    def new_name(self, base: str) -> str:
        """`base` if it is free, and otherwise `base/1`, `base/2` and so on."""
        name = base
        while name in self._names:
            self._suffixes[base] = self._suffixes.get(base, 0) + 1
            name = f"{base}/{self._suffixes[base]}"
        self._names.add(name)
        return name

    def use_opset(self, domain: str, version: int) -> None:
        """Fix a domain's version. Raise RuntimeError if it already has another."""
        if domain == ONNX and domain not in self.opsets and version not in OPSETS:
            raise ValueError(f"Unsupported opset {version} of {ONNX}. Use one from {OPSETS[0]} to {OPSETS[-1]}.")
        if self.opsets.setdefault(domain, version) != version:
            raise RuntimeError(
                f"Invalid opset 'aiOnnxOpset{version}' selected. Opset for domain {domain} already defined as "
                f"{self.opsets[domain]}."
            )

    def finished(self) -> onnx.ModelProto:
        """Return the model, with its opsets and metadata brought up to date."""
        del self.proto.opset_import[:]
        for domain, version in {ONNX: defaultAiOnnxOpset, **self.opsets}.items():
            self.proto.opset_import.add(domain="" if domain == ONNX else domain, version=version)
        onnx.helper.set_model_props(self.proto, self.metadata)
        return self.proto


def _empty_model() -> onnx.ModelProto:
    graph = onnx.GraphProto(name="BuilderGraph")
    return onnx.ModelProto(ir_version=onnx.IR_VERSION_2019_9_19, producer_name=BUILDER, graph=graph)

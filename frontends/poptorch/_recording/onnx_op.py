"""Recording one of PopART's ops: the importer converts it in a Graph of its own, whose ops are then copied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx
import torch

from ipusim.graph import Tensor
from ipusim.ops.random import SEED
from ipusim.types import INT32, UINT32
from ipusim.value import Value, constant
from popart.builder.attributes import make_attribute
from poprep.onnx.converters.custom import converter_for
from poprep.onnx.importer import Importer, ImportSettings
from poprep.onnx.registry import ONNX
from poptorch._recording.recorder import Recorder
from poptorch._tensors import to_array, within_int32


class _OneNode(Importer):
    """Leaves seeds and writes to the recorder."""

    def __init__(self, recorder: Recorder, opsets: Mapping[str, int]) -> None:
        settings = ImportSettings(
            recorder.ir.replicas, recorder.training, strided_group_norm=recorder.strided_group_norm
        )
        super().__init__(settings, opsets)
        self.recorder = recorder
        self.recorded: dict[Value, Value] = {}
        """What each of its tensors is in the recorder's Graph."""
        self.written: dict[Value, Value] = {}

    def seed(self) -> Value:
        seed = self.graph.add_input("seed", SEED)
        self.recorded[seed] = self.recorder.seed()
        return seed

    def overwrite(self, target: Value, value: Value) -> Tensor:
        self.written[target] = value
        return cast(Tensor, value)

    def record(self, node: onnx.NodeProto, tensors: Sequence[torch.Tensor], values: Sequence[Value]) -> list[Value]:
        """Add the node's ops to the recorder's Graph, and return as many of its outputs as it has."""
        for name, x, value in zip(node.input, tensors, values):
            if self.recorder.is_constant(x):  # The converter may need it now, as a shape or an axis.
                self.bind(name, self.graph.constant(to_array(within_int32(x), f"an input of {node.op_type}").copy()))
            else:
                self.bind(name, self.graph.add_input(name, value.type))
            self.recorded[self.lookup(name)] = value
        self.convert(node)
        for inner in self.graph.schedule():
            self.recorded.update(zip(inner.outputs, inner.op.apply(*map(self._recorded, inner.inputs))))
        for name, x in zip(node.input, tensors):
            if new := self.written.get(self.lookup(name)):
                self.recorder.write(x, self._recorded(new))
        outputs = [self._recorded(self.tensors[name]) for name in node.output if name in self.tensors]
        return [y.astype(INT32) if y.dtype == UINT32 else y for y in outputs]  # Few of PyTorch's ops take uint32.

    def _recorded(self, x: Any) -> Value:
        return self.recorded.get(x) or constant(x.data)


def record_onnx_op(
    recorder: Recorder,
    name: str,
    domain: str,
    version: int,
    attributes: Mapping[str, Any],
    inputs: Sequence[torch.Tensor],
    outputs: int,
) -> list[torch.Tensor] | None:
    """Return at most `outputs` results of the op, or None if PopART has no such op."""
    names = [f"input{index}" for index in range(len(inputs))], [f"output{index}" for index in range(outputs)]
    node, opsets = onnx.helper.make_node(name, *names, domain=domain), {domain or ONNX: version}
    if converter_for(node, opsets) is None:
        return None
    for key, value in attributes.items():
        try:
            node.attribute.append(make_attribute(key, value))
        except (TypeError, ValueError):
            raise recorder.error(
                f"The attribute '{key}' of {name} is {value!r}. Give a number, a string, or a list of one of those."
            ) from None
    return recorder.emit(name, lambda *values: _OneNode(recorder, opsets).record(node, inputs, values), *inputs)

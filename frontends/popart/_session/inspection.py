"""What a session can tell about its Program."""

from __future__ import annotations

import json
from typing import Any

import onnx

from ipusim.errors import popart_exception
from ipusim.program import Program, Region, Slot
from ipusim.site import MAIN
from ipusim.types import TensorType
from popart._session.ports import Ports
from popart.dataflow import DataFlow


def tensor_types(program: Program, ports: Ports) -> dict[str, TensorType]:
    """The type on one replica, unsharded, of each tensor that has a name."""
    slots = [slot for instruction in program.entries[MAIN].region.walk() for slot in instruction.outputs]
    types = {slot.name: slot.type for slot in slots if slot.name}
    types |= {name: TensorType(data.shape, data.dtype) for name, data in program.constants.items()}
    types |= {port.name: port.type for port in (*ports.inputs, *ports.anchors)}
    return types | {name: v.type.with_shape(v.whole_shape) for name, v in program.variables.items()}


def check_computes(program: Program, proto: onnx.ModelProto, flow: DataFlow) -> None:
    """Refuse an inference session that only hands back the model's inputs."""
    anchors_a_result = any(flow.isAnchored(name) for node in proto.graph.node for name in node.output)
    effects = {instruction.op.effect for instruction in program.entries[MAIN].region.walk()}
    if not anchors_a_result and effects <= {None, "host"}:
        if not flow.nAnchors():
            raise popart_exception("User must specify an anchor tensor when doing inference.")
        raise popart_exception("All operations in the main graph were pruned, nothing to compute")


def serialised(program: Program) -> str:
    """JSON in PopART's layout. The ops are poprep's own, with the bodies of loops and branches in line."""
    return json.dumps({"maingraph": _ops(program.entries[MAIN].region)})


def _ops(region: Region) -> list[dict[str, Any]]:
    return [
        {
            "type": instruction.op.name,
            "name": instruction.site.name,
            "attributes": {key: str(x) for key, x in vars(instruction.op).items() if not isinstance(x, Region)},
            "inputs": _tensors(instruction.inputs),
            "outputs": _tensors(instruction.outputs),
        }
        for instruction in region.walk()
    ]


def _tensors(slots: tuple[Slot, ...]) -> list[dict[str, Any]]:
    return [{"index": index, "name": slot.name, "shape": str(list(slot.shape))} for index, slot in enumerate(slots)]

"""What a session can tell about its Program."""

from __future__ import annotations

import json
from typing import Any

from ipusim.program import Program, Region, Slot
from ipusim.site import MAIN
from ipusim.types import TensorType
from popart._session.ports import Ports


def tensor_types(program: Program, ports: Ports) -> dict[str, TensorType]:
    """The type on one replica, unsharded, of each tensor that has a name."""
    slots = [slot for instruction in program.entries[MAIN].region.walk() for slot in instruction.outputs]
    types = {slot.name: slot.type for slot in slots if slot.name}
    types |= {name: TensorType(data.shape, data.dtype) for name, data in program.constants.items()}
    types |= {port.name: port.type for port in (*ports.inputs, *ports.anchors)}
    return types | {name: v.type.with_shape(v.whole_shape) for name, v in program.variables.items()}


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

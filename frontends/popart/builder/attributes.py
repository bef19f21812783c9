"""The Builder's methods for a node's attributes. A node is known by the set of its outputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from ipusim.errors import popart_exception
from ipusim.types import check
from poprep.onnx.tensors import attribute_value, from_array

Outputs = str | Iterable[str]


def make_attribute(name: str, value: Any) -> AttributeProto:
    """Build an ONNX attribute from a Python or NumPy value. An empty list counts as one of integers."""
    if isinstance(value, np.ndarray):
        value = from_array(value)
    elif isinstance(value, np.generic):
        value = value.item()
    empty = isinstance(value, list | tuple) and not value
    return onnx.helper.make_attribute(name, value, attr_type=AttributeProto.INTS if empty else None)


class NodeAttributes:
    """The part of `Builder` that reads and edits attributes. `nodeOutputNames` is one or more output ids of the op."""

    _producers: dict[str, onnx.NodeProto]

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        """Give an op a number, a string or a list of either. Raise popart_exception if the name is taken."""
        check(not self.nodeHasAttribute(attributeName, nodeOutputNames), f"Node already has attribute {attributeName}.")
        value = attributeValue.tolist() if isinstance(attributeValue, np.ndarray) else attributeValue
        self._node(nodeOutputNames).attribute.append(make_attribute(attributeName, value))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Tell whether the op has the attribute."""
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """Return the names of the op's attributes, the Builder's own annotations included."""
        return [attribute.name for attribute in self._node(nodeOutputNames).attribute]

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Delete an attribute. Raise popart_exception if the op does not have it."""
        names = self.getAllNodeAttributeNames(nodeOutputNames)
        check(attributeName in names, f"Cannot remove attribute {attributeName} as it does not exist.")
        del self._node(nodeOutputNames).attribute[names.index(attributeName)]

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        """Return an attribute that is an integer. Raise popart_exception if it is absent or of another type."""
        return self._get(attributeName, nodeOutputNames, AttributeProto.INT, "an integer")

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[int]:
        """Return an attribute that is a list of integers. Raise popart_exception if it is absent or of another type."""
        return list(self._get(attributeName, nodeOutputNames, AttributeProto.INTS, "an integer vector"))

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        """Return an attribute that is a float. Raise popart_exception if it is absent or of another type."""
        return self._get(attributeName, nodeOutputNames, AttributeProto.FLOAT, "a float")

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[float]:
        """Return an attribute that is a list of floats. Raise popart_exception if it is absent or of another type."""
        return list(self._get(attributeName, nodeOutputNames, AttributeProto.FLOATS, "a float vector"))

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        """Return an attribute that is a string. Raise popart_exception if it is absent or of another type."""
        return self._get(attributeName, nodeOutputNames, AttributeProto.STRING, "a string")

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[str]:
        """Return an attribute that is a list of strings. Raise popart_exception if it is absent or of another type."""
        return list(self._get(attributeName, nodeOutputNames, AttributeProto.STRINGS, "a string vector"))

    def _node(self, outputs: Outputs) -> onnx.NodeProto:
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._producers.get(min(names, default=""))
        if node is None or not names <= set(node.output):
            raise popart_exception(
                f"Could not find a node with outputs {sorted(names)}. Give ids that one op returned."
            )
        return node

    def _get(self, name: str, outputs: Outputs, type: int, description: str) -> Any:
        for attribute in self._node(outputs).attribute:
            if attribute.name == name:
                check(attribute.type == type, f"Attribute {name} is not {description}.")
                return attribute_value(attribute)
        raise popart_exception(f"Node does not have an attribute {name}.")

    def _set(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self.addNodeAttribute(name, value, outputs)

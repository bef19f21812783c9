"""What front ends record on the nodes of a Graph."""

from dataclasses import dataclass
from typing import Literal, TypedDict

Kind = Literal["product", "view", "norm", "batch_norm", "softmax", "likelihood", "loss", "other"]
"""All that a transform may ask about an operation. A "likelihood" is a loss that reads a softmax's result."""


@dataclass(frozen=True, eq=False)
class Origin:
    """One operation of the user's, such as an ONNX node or a PyTorch call. The nodes that it becomes share it."""

    operation: str
    """Its name in the front end, for messages."""
    kind: Kind = "other"
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class Notes(TypedDict, total=False):
    """The type of `Node.notes`, which at run time is a plain dict."""

    recompute: Literal["Checkpoint", "Recompute"]
    """The user's choice for the outputs: keep them for the backward pass, or compute them again."""
    checkpoint: bool
    """The node comes from `Builder.checkpointOutput`."""
    location: tuple[bool, bool]
    """Whether the outputs rest off chip, and whether they are sharded."""
    function: str
    """The `popxl.ops` function that added the node, noted on the last node of each call."""
    copies_tiles: bool
    """The node copies between IO tiles and compute tiles."""
    # Poplar's tuning hints. They are only recorded.
    available_memory_proportion: float | None
    partials_type: str
    enable_conv_dithering: bool
    use_fully_connected_pass: bool

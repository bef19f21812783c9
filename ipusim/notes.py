"""What front ends record on the nodes of a Graph."""

from typing import Any, Literal, TypedDict


class Notes(TypedDict, total=False):
    """The type of `Node.notes`, which at run time is a plain dict."""

    onnx: Any
    """The user's op: a NodeProto, or anything with `op_type`, `input` and `output`. Its nodes share the object."""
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
    memory_proportion: float
    partials_type: str
    priority: float
    enable_conv_dithering: bool
    use_fully_connected_pass: bool

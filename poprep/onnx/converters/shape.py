"""Ops that rearrange a tensor."""

from __future__ import annotations

import math

from ipusim.errors import popart_exception
from ipusim.ops.shape import Detach, Transpose, broadcast_to, tile
from ipusim.types import broadcast_shape, check
from ipusim.value import Value
from poprep.onnx.marks import DETACHED
from poprep.onnx.operands import distinct_axes, integers
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.spelling import shape_text


@converts("Identity")
@converts("TensorRemap", "AutoLossScaleProxy", domain=GRAPHCORE)
def identity(node: OnnxNode, x: Value) -> Value:
    return Detach()(x) if node.marks.get(DETACHED) else x


@converts("Reshape")
@converts("Reshape", domain=GRAPHCORE)
def reshape(node: OnnxNode, x: Value, shape: Value | None = None) -> Value:
    given = list(integers(node, shape, "shape"))
    check(
        given.count(-1) <= 1,
        f"The shape input to ReshapeOp can only use -1 to specify one unknown dimension, but it is {given}.",
    )
    check(min(given, default=0) >= -1, f"The shape {given} has a negative length other than -1.")
    lengths = given
    if not node.get("allowzero", 0):
        check(0 not in given[x.rank :], f"A 0 in {given} copies a length that {x.type} does not have.")
        lengths = [length or x.shape[axis] for axis, length in enumerate(given)]
    if -1 in lengths:
        known = -math.prod(lengths)
        check(known and x.type.size % known == 0, f"No length in place of the -1 in {given} fits {x.type}.")
        lengths = [x.type.size // known if length == -1 else length for length in lengths]
    return x.reshape(lengths)


@converts("Flatten")
def flatten(node: OnnxNode, x: Value) -> Value:
    axis = node.get("axis", 1)
    check(abs(axis) <= x.rank, f"Cannot flatten {x.type} at axis {axis}: it must be from {-x.rank} to {x.rank}.")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    units = [axis for axis, length in enumerate(x.shape) if length == 1]
    dropped = distinct_axes(integers(node, axes, "axes"), x.rank) or units
    check(set(dropped) <= set(units), f"Cannot squeeze the axes {list(dropped)} of {x.type}: each must have length 1.")
    return x.reshape(length for axis, length in enumerate(x.shape) if axis not in dropped)


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    given, shape = integers(node, axes, "axes"), list(x.shape)
    for axis in sorted(distinct_axes(given, x.rank + len(given))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converts("Transpose")
def transpose(node: OnnxNode, x: Value) -> Value:
    permutation = node.get("perm") or tuple(reversed(range(x.rank)))
    check(
        len(permutation) == x.rank,
        f"Rank of permutation tensor {shape_text(permutation)}, rank {len(permutation)} must be equal to rank of input "
        f"tensor, shape {shape_text(x.shape)}, rank {x.rank}.",
    )
    return Transpose(distinct_axes(permutation, x.rank))(x)


@converts("Expand")
def expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    return broadcast_to(x, broadcast_shape(x.shape, integers(node, shape)))


@converts("Tile")
def tiled(node: OnnxNode, x: Value, repeats: Value) -> Value:
    name = f"The 'repeats' input of Tile, '{node.proto.input[1]}',"
    try:
        counts = integers(node, repeats)
    except popart_exception as error:
        raise popart_exception(f"{error} {name} must be of type Constant") from None
    check(
        len(counts) == x.rank,
        f"{name} is {list(counts)}, but should have one element for each dimension of the data tensor",
    )
    check(
        min(counts, default=0) >= 0, f"{name} is {list(counts)}. Values must be non-negative in each shape dimension."
    )
    return tile(x, counts)


@converts("DepthToSpace")
@converts("DepthToSpace", domain=GRAPHCORE)
def depth_to_space(node: OnnxNode, x: Value) -> Value:
    block, mode = _blocks(node, x)
    batch, channels, height, width = x.shape
    check(
        channels % block**2 == 0, f"The {channels} channels must be a multiple of the block size squared, {block**2}."
    )
    depth = channels // block**2
    parts, order = (
        ((block, block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, block, block), (0, 1, 4, 2, 5, 3))
    )
    return Transpose(order)(x.reshape((batch, *parts, height, width))).reshape(
        (batch, depth, height * block, width * block)
    )


@converts("SpaceToDepth")
def space_to_depth(node: OnnxNode, x: Value) -> Value:
    block, mode = _blocks(node, x)
    batch, channels, height, width = x.shape
    check(
        height % block == width % block == 0, f"The block size, {block}, must divide the height and width of {x.type}."
    )
    blocks = x.reshape((batch, channels, height // block, block, width // block, block))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return Transpose(order)(blocks).reshape((batch, channels * block**2, height // block, width // block))


def _blocks(node: OnnxNode, x: Value) -> tuple[int, str]:
    """The size of a block, and the order of its elements among the channels."""
    check(x.rank == 4, f"{node.op_type} takes a tensor of shape [N, C, H, W], but got {x.type}.")
    size, mode = node["blocksize"], node.get("mode", "DCR")
    check(size > 0, f"The block size must be positive, but it is {size}.")
    check(mode in ("DCR", "CRD"), f"The mode of {node.op_type} must be DCR or CRD, but it is '{mode}'.")
    return size, mode

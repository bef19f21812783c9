"""Convolutions."""

from __future__ import annotations

import itertools
from functools import partial

from ipusim.ops.convolution import conv, conv_transpose
from ipusim.ops.sampling import deformable_conv
from ipusim.ops.scaled_products import scaled_product
from ipusim.ops.shape import Transpose
from ipusim.ops.slicing import sliced
from ipusim.ops.windows import Sliding, spatial_shape, spread_out
from ipusim.types import check
from ipusim.value import Value
from poprep.onnx.limits import follows_popart
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.spelling import shape_text


def sliding(node: OnnxNode) -> Sliding:
    """Read the strides, dilations and padding of a convolution or a pool."""
    strides, dilations, pads = (node.get(name, ()) for name in ("strides", "dilations", "pads"))
    return Sliding(strides, dilations, pads, node.get("auto_pad") or "NOTSET", keeps_last=follows_popart(node))


@converts("Conv", "ConvTranspose")
def convolution(
    node: OnnxNode, x: Value, w: Value, bias: Value | None = None, log2_scale: Value | None = None
) -> Value:
    _check_kernel_shape(node, w)
    options = {"sliding": sliding(node), "groups": node.get("group", 1)}
    if node.op_type == "Conv":
        product = partial(conv, **options)
    else:
        output = {name: node.get(name, ()) for name in ("output_padding", "output_shape")}
        product = partial(conv_transpose, **options, **output, popart_rounding=follows_popart(node))
    if log2_scale is None or bias is None:
        return scaled_product(partial(product, bias=bias), x, w, log2_scale)
    return add_bias(node, scaled_product(partial(product, bias=None), x, w, log2_scale), bias)


@converts("DeformConv")
def deformable_convolution(
    node: OnnxNode, x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    _check_kernel_shape(node, w)
    y = deformable_conv(x, w, offsets, mask, sliding(node), node.get("group", 1), node.get("offset_group", 1))
    return add_bias(node, y, bias) if bias else y


@converts("MultiConv", domain=GRAPHCORE)
def several_convolutions(node: OnnxNode, *inputs: Value | None) -> list[Value]:
    """Each convolution has three inputs, and takes its share of each attribute in turn."""
    count = node["numConvs"]
    check(
        3 * count - 1 <= len(inputs) <= 3 * count, f"{count} convolutions need 3 inputs each: data, weights and bias."
    )
    triples = [(x, w, bias) for x, w, bias in itertools.zip_longest(*[iter(inputs)] * 3) if x and w]
    check(len(triples) == count, "Each convolution must have at least two inputs - data and weights")
    ranks = [len(spatial_shape(x)) for x, _, _ in triples]

    def shares(name: str, per_axis: int = 1) -> list[tuple[int, ...]]:
        values, bounds = node.get(name, ()), [per_axis * bound for bound in itertools.accumulate(ranks, initial=0)]
        check(len(values) in (0, bounds[-1]), f"These convolutions need {bounds[-1]} {name}, but got {len(values)}.")
        return [values[start:stop] for start, stop in itertools.pairwise(bounds)]

    slidings = map(Sliding, shares("strides"), shares("dilations"), shares("pads", 2))
    outputs = []
    for (x, w, bias), own, dilations, pads in zip(triples, slidings, shares("inDilations"), shares("outPads", 2)):
        y = spread_out(conv(spread_out(x, dilations), w, None, own), pads=pads)
        outputs.append(y if bias is None else add_bias(node, y, bias))
    return outputs


@converts("AddBias", domain=GRAPHCORE)
def add_bias(node: OnnxNode, x: Value, bias: Value) -> Value:
    check(x.rank >= 2 and bias.shape == x.shape[1:2], f"The bias, {bias.type}, must match the channels of {x.type}.")
    return x + bias.reshape((*bias.shape, *(1,) * (x.rank - 2)))


@converts("ConvFlipWeights", domain=GRAPHCORE)
def flip_weights(node: OnnxNode, w: Value) -> Value:
    """The filters of the transposed convolution: mirrored, with each group's inputs and outputs exchanged."""
    kernel, groups = spatial_shape(w), node.get("group", 1)
    check(groups > 0 and w.shape[0] % groups == 0, f"The group count, {groups}, must divide axis 0 of {w.type}.")
    outputs, inputs = w.shape[0] // groups, w.shape[1]
    swapped = Transpose((0, 2, 1, *range(3, w.rank + 1)))(w.reshape((groups, outputs, inputs, *kernel)))
    mirror = dict.fromkeys(range(2, w.rank), slice(None, None, -1))
    return sliced(swapped.reshape((groups * inputs, outputs, *kernel)), mirror)


def _check_kernel_shape(node: OnnxNode, w: Value) -> None:
    kernel = node.get("kernel_shape") or w.shape[2:]
    check(
        kernel == w.shape[2:],
        f"kernel_shape, {shape_text(kernel)}, does not match inferred shape from weight input '{node.proto.input[1]}', "
        f"{shape_text(w.shape[2:])}",
    )

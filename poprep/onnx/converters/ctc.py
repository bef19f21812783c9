"""Connectionist temporal classification."""

from __future__ import annotations

import onnx

from ipusim.ops.ctc import CtcBeamSearch, CtcLoss, CtcLossGrad
from ipusim.ops.elementwise import Maximum, widened
from ipusim.ops.loss import reduce_loss
from ipusim.ops.shape import Detach
from ipusim.types import FLOAT32, HALVES, check
from ipusim.value import Value, full
from poprep.onnx.converters.loss import reduction_of
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.spelling import type_name


@converts("Ctc", domain=GRAPHCORE)
def ctc_loss(node: OnnxNode, x: Value, targets: Value, lengths: Value, target_lengths: Value) -> list[Value]:
    """A mean first divides each loss by the length of its target, as in PyTorch.

    A second output is the gradient of each sample's own loss, which PopART keeps for the backward pass.
    """
    dtypes = {"UNDEFINED": x.dtype} | {type_name(dtype): dtype for dtype in (FLOAT32, *HALVES)}
    name = node.get("outDataType", "UNDEFINED")
    if name.upper() not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        name = "UNDEFINED"  # PopART takes a word that names no type, and Graphcore's Conformer misspells this one.
    check(name in dtypes, f"The outDataType of a CTC loss is {name}. Use one of {', '.join(dtypes)}.")
    op, reduction = CtcLoss(node.get("blank", 0), bool(node.get("zeroInfinity"))), reduction_of(node)
    losses = op(widened(x), targets, lengths, target_lengths)
    if reduction == "mean":
        losses = losses / Maximum()(target_lengths.astype(losses.dtype), losses.lift(1))
    outputs = [reduce_loss(losses, reduction)]
    if node.output_count > 1:
        gradient, ones = CtcLossGrad(op.blank, op.zero_infinity), full(losses.shape, losses.dtype, 1)
        outputs.append(Detach()(gradient(ones, widened(x), targets, lengths, target_lengths)))
    return [y.astype(dtypes[name]) for y in outputs]


@converts("CtcBeamSearchDecoder", domain=GRAPHCORE)
def beam_search(node: OnnxNode, x: Value, lengths: Value) -> tuple[Value, ...]:
    return CtcBeamSearch(node.get("blank", 0), node.get("beam_width", 100), node.get("top_paths", 1)).apply(x, lengths)

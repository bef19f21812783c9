"""Random ops."""

from __future__ import annotations

import numpy as np

from ipusim.ops import random
from ipusim.types import BOOL, FLOAT32, TensorType, check
from ipusim.value import Value, full
from poprep.onnx.marks import TRAINING
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.tensors import device_dtype, host_dtype


@converts("Dropout")
def dropout(node: OnnxNode, x: Value, ratio: Value | None = None, mode: Value | None = None) -> tuple[Value, Value]:
    """An inference session never drops, so that a model exported for training can be evaluated as it is."""
    share = _checked_ratio(node.get("ratio", 0.5) if ratio is None else node.static(ratio).item())
    wanted = not node.get("is_test", 0) if node.opset < 12 else mode is not None and node.static(mode).item()
    if not (node.training and (wanted or node.marks.get(TRAINING)) and share):
        return x, full(x.shape, BOOL, True)
    _refuse_seed(node)
    return random.dropout(x, node.seed(), share)


@converts("ShapedDropout", domain=GRAPHCORE)
def shaped_dropout(node: OnnxNode, x: Value) -> Value:
    share, shape = _checked_ratio(node.get("ratio", 0.5)), tuple(node["shape"])
    check(
        len(shape) <= x.rank and all(kept in (1, length) for kept, length in zip(shape[::-1], x.shape[::-1])),
        f"ShapedDropout: incompatible input tensor and dropout shape. {list(shape)} must broadcast to {list(x.shape)}.",
    )
    return random.dropout(x, node.seed(), share, shape)[0] if node.training and share else x


@converts("RandomNormal", "RandomNormalLike")
def normal(node: OnnxNode, like: Value | None = None) -> Value:
    return random.RandomNormal(_sample_type(node, like), node.get("mean", 0.0), node.get("scale", 1.0))(node.seed())


@converts("RandomUniform", "RandomUniformLike")
def uniform(node: OnnxNode, like: Value | None = None) -> Value:
    return random.RandomUniform(_sample_type(node, like), node.get("low", 0.0), node.get("high", 1.0))(node.seed())


@converts("Bernoulli")
def bernoulli(node: OnnxNode, probability: Value) -> Value:
    """ONNX's body for this op gives 1 with the opposite probability to the one that its text promises."""
    _refuse_seed(node)
    draws = random.RandomUniform(TensorType(probability.shape, FLOAT32), 0.0, 1.0)(node.seed())
    dtype = device_dtype(host_dtype(node["dtype"])) if node.get("dtype") else probability.dtype
    return (draws < probability.astype(FLOAT32)).astype(dtype)


def _sample_type(node: OnnxNode, like: Value | None) -> TensorType:
    _refuse_seed(node)
    if "dtype" not in node.attributes:
        return like.type if like else TensorType(node["shape"], FLOAT32)
    dtype = host_dtype(node["dtype"])
    check(
        dtype != np.float64,
        "Unsupported data type requested. The data type DOUBLE is not supported in Poplar: use FLOAT or FLOAT16.",
    )
    return TensorType(like.shape if like else node["shape"], dtype)


def _checked_ratio(ratio: float) -> float:
    check(0 <= ratio < 1, f"The ratio value {ratio:g} is not valid. Please use a value in the interval [0,1)")
    return ratio


def _refuse_seed(node: OnnxNode) -> None:
    check(node.get("seed") is None, "Optional seed attribute is not supported. Use session::setRandomSeed instead.")

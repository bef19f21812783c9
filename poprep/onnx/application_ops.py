"""The ops that public programs register from C++. A user's `poprep.CustomOp` of the same name goes before these."""

from __future__ import annotations

import math

import numpy as np

from ipusim.ops.random import RandomUniform
from ipusim.ops.shape import Identity, move_axis
from ipusim.types import FLOAT32, INT32, check
from ipusim.value import Value, constant, full
from poprep.addons import ops
from poprep.compiler.training.averaging import MovingAverage
from poprep.onnx.converters.elementwise import nothing
from poprep.onnx.registry import CONVERTERS, GRAPHCORE, ONNX, Converter, OnnxNode
from poprep_collectives import Grouping


def _suppress(node: OnnxNode, scores: Value, boxes: Value) -> tuple[Value, ...]:
    count, overlap = node.get("numDetections", 100), node.get("threshold", 0.5)
    op = ops.SuppressOverlaps(count, overlap, node.get("scoreThreshold", -math.inf), node.get("sigma", 0.0))
    return op.apply(scores, boxes)


def _all_reduce(node: OnnxNode, x: Value) -> Value:
    replicas = node.importer.ir.replicas
    count, stride, size = node.marks.get("__collectiveReplicaGrouping", (replicas, 1, replicas))
    if node.shapes_only:  # A Builder need not know how many replicas there will be.
        return Identity()(x)
    check(
        count == replicas and min(stride, size) > 0 and replicas % (stride * size) == 0,
        f"Groups of {size} with stride {stride} among {count} replicas do not fit the replication factor, {replicas}.",
    )
    return ops.AllReduceOneWay(Grouping.strided(replicas, stride, size), bool(node["backwards"]))(x)


def _all_to_all(node: OnnxNode, x: Value) -> Value:
    return ops.AllToAll(Grouping.strided(node.importer.ir.replicas))(x)


def _quantise(node: OnnxNode, x: Value) -> Value:
    rounding, gradient, bits = node["rounding"], node["bwd"], (node["exponent_bits"], node["mantissa_bits"])
    check(rounding in ("nearest", "stochastic"), f"rounding must be 'nearest' or 'stochastic', not {rounding!r}.")
    check(gradient in ("quantise", "ste", "stop"), f"bwd must be 'quantise', 'ste' or 'stop', not {gradient!r}.")
    check(1 <= bits[0] <= 8 and 0 <= bits[1] <= 23, f"float32 cannot hold {bits} bits of exponent and mantissa.")
    uniform = RandomUniform(x.type.with_dtype(FLOAT32), 0.0, 1.0)
    thresholds = [
        uniform(node.seed()) if is_rounded and rounding == "stochastic" else full((), FLOAT32, 0.5)
        for is_rounded in (node["fwd"], gradient == "quantise")
    ]
    return ops.SimulatedQuant(*bits, bool(node["fwd"]), gradient)(x, *thresholds)


def _sparse_product(node: OnnxNode, x: Value) -> Value:
    """The matrix is given as square blocks, each with the row and the column of its first element."""
    mode, size, shape = node["mode"], node["block_size"], (node["n_rows"], node["n_cols"])
    check(mode in ("sparse_dense", "dense_sparse"), f"mode must be 'sparse_dense' or 'dense_sparse', not {mode!r}.")
    check(x.rank == 2, f"The dense operand must be a matrix, but it is {x.type}.")
    inside = np.indices((size, size)).reshape(2, 1, -1)
    rows, columns = (np.array([node["rows"], node["cols"]], INT32)[:, :, None] + inside).reshape(2, -1)
    values, order = np.array(node["values"], x.dtype), np.lexsort((columns, rows))
    check(
        len(values) == len(rows) and all(((i >= 0) & (i < n)).all() for i, n in zip((rows, columns), shape)),
        f"The blocks must lie within {list(shape)}, and have {size} x {size} values each.",
    )
    starts = np.searchsorted(rows[order], np.arange(shape[0] + 1))
    matrix = constant(values[order]), constant(columns[order].astype(INT32)), constant(starts.astype(INT32))
    if mode == "dense_sparse":
        return ops.SparseMatmul(shape)(x, *matrix)
    return move_axis(ops.SparseMatmul(shape, transposed=True)(move_axis(x, 1, 0), *matrix), 1, 0)


APPLICATION_OPS: dict[tuple[str, str], Converter] = {
    # Graphcore's examples. CopyTensor and RemapCE change the tile layout, which is not simulated.
    (GRAPHCORE, "CopyTensor"): nothing,
    (GRAPHCORE, "Nms"): _suppress,
    (GRAPHCORE, "RemapCE"): nothing,
    ("com.acme", "ExpMovAvg"): lambda node, weight, average, factor: MovingAverage()(weight, average, factor),
    ("custom.ops", "LeakyRelu"): CONVERTERS[ONNX, "LeakyRelu"],
    # optimum-graphcore
    ("optimum.custom_ops", "GroupQuantizeDecompress"): lambda node, packed, scale, bias: ops.InterleavedDecompress()(
        packed, scale, bias
    ),
    # poptorch-experimental-addons
    (GRAPHCORE, "AutogradProxy"): lambda node, x, proxy: ops.AutogradProxy()(x, proxy),
    (GRAPHCORE, "L1Distance"): lambda node, a, b: ops.DistanceMatrix(1)(a, b),
    (GRAPHCORE, "L2Distance"): lambda node, a, b: ops.DistanceMatrix(2)(a, b),
    (GRAPHCORE, "ReplicatedAllReduceTP"): _all_reduce,
    (GRAPHCORE, "ReplicatedAllToAll"): _all_to_all,
    (GRAPHCORE, "SimulatedQuant"): _quantise,
    (GRAPHCORE, "StaticSparseMatmul"): _sparse_product,
}

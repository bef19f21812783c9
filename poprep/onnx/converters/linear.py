"""Matrix products."""

from __future__ import annotations

from ipusim.ops.matmul import MatMul, matmul
from ipusim.value import Value
from poprep.onnx.registry import OnnxNode, converts


@converts("MatMul")
def matrix_product(node: OnnxNode, a: Value, b: Value) -> Value:
    return matmul(a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else x * factor

    product = scaled(MatMul(bool(node.get("transA")), bool(node.get("transB")))(a, b), node.get("alpha", 1))
    return product if c is None else product + scaled(c, node.get("beta", 1))

"""Matrix products and determinants."""

from __future__ import annotations

from ipusim.errors import popart_exception
from ipusim.ops.determinant import Determinant
from ipusim.ops.einsum import einsum
from ipusim.ops.matmul import MatMul, matmul
from ipusim.ops.scaled_products import scaled_product
from ipusim.ops.shape import move_axis
from ipusim.types import broadcast_shape, check, is_float
from ipusim.value import Value
from poprep.onnx.registry import OnnxNode, converts
from poprep.onnx.spelling import shape_text, versioned_type


@converts("MatMul")
def matrix_product(node: OnnxNode, a: Value, b: Value, log2_scale: Value | None = None) -> Value:
    _check_operands(node, a, b)
    y = scaled_product(matmul, a, b, log2_scale)
    _check_serialisation(node, a, b)
    return y


@converts("Gemm")
def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return x * factor if is_float(x.dtype) else (x.astype(float) * factor).astype(x.dtype)

    general, swap_a = node.opset >= 29, bool(node.get("transA"))
    fits = b.rank == 2 and (a.rank == 2 or (general and a.rank > 0))
    check(fits, f"Gemm multiplies two matrices, but got {a.type} and {b.type}. Use MatMul.")
    if a.rank == 2:
        product = MatMul(swap_a, bool(node.get("transB")))(a, b)
    else:
        a = move_axis(a, a.rank - 1, a.rank - 2) if swap_a and a.rank > 1 else a
        product = matmul(a, move_axis(b, 1, 0) if node.get("transB") else b)
    product = scaled(product, node.get("alpha", 1))
    if c is None or (general and node.get("beta") == 0):
        return product
    fits = broadcast_shape(product.shape, c.shape) == product.shape
    check(fits, f"Gemm's third input, {c.type}, must broadcast to the product, {product.type}.")
    return product + scaled(c, node.get("beta", 1))


@converts("Einsum")
def einstein_sum(node: OnnxNode, *operands: Value) -> Value:
    return einsum(node["equation"], *operands)


@converts("Det")
def determinant(node: OnnxNode, x: Value) -> Value:
    return Determinant()(x)


def _check_operands(node: OnnxNode, a: Value, b: Value) -> None:
    """Refuse shapes that have no product, in PopART's words."""
    lhs, rhs = node.proto.input[:2]
    if not (a.rank and b.rank):
        fault = f"doesn't support scalar tensor {rhs if a.rank else lhs} as the {'rhs' if a.rank else 'lhs'} input"
    elif a.shape[-1] != b.shape[-2:][0]:
        fault = f"contracting dimensions unequal: lhs '{lhs}' {shape_text(a.shape)}, rhs '{rhs}' {shape_text(b.shape)}"
    else:
        return
    inputs, outputs = ", ".join(node.proto.input), ", ".join(node.proto.output)
    raise popart_exception(f"Op({versioned_type(node)}, inputs=[{inputs}], outputs=[{outputs}]) {fault}")


def _check_serialisation(node: OnnxNode, a: Value, b: Value) -> None:
    """Serialising a product saves memory on a device and changes no value here, but the pieces must be equal."""
    lengths = {
        "input_channels": a.shape[-2] if a.rank > 1 else 1,
        "reducing_dim": a.shape[-1],
        "output_channels": b.shape[-1] if b.rank > 1 else 1,
    }
    mode, factor = node.marks.get("__serialize_matmul_mode"), node.marks.get("__serialize_matmul_factor", 0)
    if mode in lengths and factor:
        check(
            factor > 0 and lengths[mode] % factor == 0,
            f"Invalid serialisation factor {factor} for {mode.removesuffix('_dim').replace('_', ' ')} dim "
            f"{lengths[mode]}. {mode} dim should be a multiple of the serialisation factor.",
        )

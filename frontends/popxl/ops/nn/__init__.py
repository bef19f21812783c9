"""Matrix products, convolutions, pooling and normalisation."""

from popxl.ops.nn.convolution import conv, conv_pow2scaled, conv_transpose, conv_transpose_pow2scaled
from popxl.ops.nn.normalization import batch_norm_inference, group_norm, layer_norm
from popxl.ops.nn.pooling import average_pool, max_pool, roi_align
from popxl.ops.nn.products import matmul, matmul_pow2scaled
from popxl.ops.nn.windows import PadType

__all__ = [
    "PadType",
    "average_pool",
    "batch_norm_inference",
    "conv",
    "conv_pow2scaled",
    "conv_transpose",
    "conv_transpose_pow2scaled",
    "group_norm",
    "layer_norm",
    "matmul",
    "matmul_pow2scaled",
    "max_pool",
    "roi_align",
]

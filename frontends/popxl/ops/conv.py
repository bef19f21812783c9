"""Where programs import `PadType` from. The attribute `popxl.ops.conv` is the function."""

from popxl.ops.nn.convolution import conv, conv_pow2scaled, conv_transpose, conv_transpose_pow2scaled
from popxl.ops.nn.windows import PadType

__all__ = ["PadType", "conv", "conv_pow2scaled", "conv_transpose", "conv_transpose_pow2scaled"]

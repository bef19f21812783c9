"""Python definitions of the ops that popxl-addons, Llama and Dolly build from C++."""

from poprep.addons.collectives import AllGatherStrided, AllReduceStrided, AllReduceTP, ReduceScatterStrided
from poprep.addons.layers import (
    GradReduceSquareAdd,
    LayerNormDistributed,
    LinearLayout,
    RotaryHalves,
    RotaryPosEmbed,
    SparseMatmul,
)
from poprep.addons.losses import CrossEntropyAcrossIpus, CrossEntropySharded
from poprep.addons.quantisation import Fp8Scale, GroupQuantizeDecompress

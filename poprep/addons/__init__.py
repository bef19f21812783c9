"""The ops that popxl-addons builds from C++, as custom ops. `popart._internal.addons` hands them to it."""

from poprep.addons.collectives import AllGatherStrided, AllReduceStrided, AllReduceTP, ReduceScatterStrided
from poprep.addons.layers import GradReduceSquareAdd, LayerNormDistributed, LinearLayout, RotaryPosEmbed, SparseMatmul
from poprep.addons.losses import CrossEntropyAcrossIpus, CrossEntropySharded
from poprep.addons.quantisation import Fp8Scale, GroupQuantizeDecompress

"""Python definitions of the ops that public programs build from C++."""

from poprep.addons.ops.collectives import AllGatherStrided, AllReduceStrided, AllReduceTP, ReduceScatterStrided
from poprep.addons.ops.detection import SuppressOverlaps
from poprep.addons.ops.layers import (
    GradReduceSquareAdd,
    LayerNormDistributed,
    LinearLayout,
    RotaryHalves,
    RotaryPosEmbed,
    SparseMatmul,
)
from poprep.addons.ops.losses import CrossEntropyAcrossIpus, CrossEntropySharded
from poprep.addons.ops.quantisation import Fp8Scale, GroupQuantizeDecompress, InterleavedDecompress
from poprep.addons.ops.research import AllReduceOneWay, AllToAll, AutogradProxy, DistanceMatrix, SimulatedQuant

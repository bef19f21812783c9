import numpy as np

from ipusim.ops.random import DeriveSeed, RandomNormal, RandomUniform, StochasticRound, dropout
from ipusim.types import TensorType
from tests.ipusim.ops.harness import SEED, Case, In

CASES = [
    Case(DeriveSeed(3), None, [SEED]),
    Case(DeriveSeed(0), None, [SEED, In((), 0, 100, np.uint32)], "DeriveSeed with a modifier"),
    Case(lambda x, seed: dropout(x, seed, 0.3), None, [(5, 7), SEED], "dropout"),
    Case(lambda x, seed: dropout(x, seed, 0.3, (5, 1)), None, [(2, 5, 7), SEED], "shaped dropout"),
    Case(RandomNormal(TensorType((5, 7), np.float32), 1.0, 2.0), None, [SEED]),
    Case(RandomUniform(TensorType((5, 7), np.float16), -1.0, 2.0), None, [SEED]),
    Case(StochasticRound(1), lambda x, seed: x, [(5, 7), SEED], gradient=False, tolerance=1e-3),
]

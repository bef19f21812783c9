from functools import partial

import numpy as np

from ipusim.ops.einsum import einsum
from tests.ipusim.ops.harness import Case

EQUATIONS = {
    "bhqd, bhkd -> bhqk": [(2, 3, 4, 5), (2, 3, 2, 5)],
    "...ji,...jA": [(3, 1, 4, 2), (5, 4, 3)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
    "ijii->ji": [(3, 2, 3, 3)],
    "ii": [(3, 3)],
    "i,jk->ji": [(3,), (2, 4)],
    "ij,ij->ij": [(1, 3), (1, 1)],
    "ij,j->": [(2, 1), (3,)],
}

CASES = [Case(partial(einsum, e), partial(np.einsum, e), shapes, e, tolerance=1e-4) for e, shapes in EQUATIONS.items()]

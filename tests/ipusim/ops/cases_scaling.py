import numpy as np

from ipusim.ops.scaling import AsHalf
from tests.ipusim.ops.harness import Case, In

CASES = [
    # The input is beyond float16, and only the quotient is rounded.
    Case(
        lambda x: AsHalf()(x) / 1024,
        lambda x: (x / 1024).astype(np.float16),
        [In((3,), 1e5, 1e6)],
        name="AsHalf",
        gradient=False,
    ),
]

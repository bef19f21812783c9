import numpy as np
from scipy.interpolate import BSpline

from ipusim.ops.spline import SplineBasis, SplineWeighting
from tests.ipusim.ops.harness import Case, In


def basis(degree):
    bump = BSpline.basis_element(np.arange(degree + 2))

    def oracle(coordinates, sizes, is_open):
        scaled = coordinates.astype(np.float64) * (sizes - degree * is_open)
        offsets = np.array([(first, second) for second in range(degree + 1) for first in range(degree + 1)])
        places = (scaled.astype(int)[:, None] + offsets) % sizes
        return bump(scaled[:, None] % 1 + degree - offsets).prod(2), places[..., 0] + sizes[0] * places[..., 1]

    inputs = [In((5, 2), 0, 1), In((2,), 4, 8, np.int32), In((2,), 0, 2, np.uint8)]
    return Case(SplineBasis(degree), oracle, inputs, f"SplineBasis {degree}", gradient=False)


CASES = [
    *map(basis, (1, 2, 3)),
    Case(
        SplineWeighting(),
        lambda x, weights, basis, indices: np.einsum("ei,esio,es->eo", x, weights[indices], basis),
        [(5, 3), (6, 3, 2), (5, 4), In((5, 4), 0, 6, np.int32)],
        gradient=False,
    ),
]

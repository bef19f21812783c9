import numpy as np

from ipusim.ops.determinant import Determinant
from ipusim.ops.fourier import fourier
from tests.ipusim.ops.harness import Case, In

SINGULAR = In((3, 3), draw=lambda rng: rng.uniform(1, 2, (3, 3)) * [1, 0, 1])


def transformed(name, parts, length):
    def oracle(x):
        y = getattr(np.fft, name)(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, axis=1)
        return np.stack([y] if name == "irfft" else [y.real, y.imag], -1)

    options = {"inverse": name.startswith("i"), "onesided": "r" in name}
    return Case(lambda x: fourier(x, 1, length, **options), oracle, [(2, 5, 3, parts)], f"{name} of {length}")


CASES = [
    transformed("fft", 1, None),
    transformed("fft", 2, 7),
    transformed("ifft", 2, 4),
    transformed("rfft", 1, 6),
    *(transformed("irfft", 2, length) for length in (None, 5, 12)),
    Case(Determinant(), np.linalg.det, [(2, 3, 3)]),
    Case(Determinant(), np.linalg.det, [SINGULAR], "singular Determinant"),
]

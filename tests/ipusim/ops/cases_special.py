import math
from statistics import NormalDist

import numpy as np

from ipusim.ops.linear_systems import Cholesky, LogDeterminant, Solve
from ipusim.ops.matmul import MatMul
from ipusim.ops.special import LogCumSumExp, Polygamma, Special
from tests.ipusim.ops.harness import Case, In

ANY, POSITIVE, UNIT = In((7,)), In((7,), 0.5, 3), In((7,), 0.1, 0.9)
REGULAR = In((2, 3, 3), draw=lambda rng: rng.uniform(-1, 1, (2, 3, 3)) + np.diag([3, -3, 3]))
NORMAL = NormalDist()


def bessel(order, x):
    return sum((x / 2) ** (2 * k + order) / math.factorial(k) / math.factorial(k + order) for k in range(20))


def special(name, oracle, spec):
    return Case(Special(name), np.vectorize(lambda x: oracle(float(x))), [spec], name)


def digamma(x):
    return (math.lgamma(float(x) + 1e-5) - math.lgamma(float(x) - 1e-5)) / 2e-5


def running(x):
    return np.log(np.exp(x).cumsum(1))


CASES = [
    special("erfc", math.erfc, ANY),
    special("erfcx", lambda x: math.exp(x * x) * math.erfc(x), ANY),
    special("erfinv", lambda x: NORMAL.inv_cdf((x + 1) / 2) / math.sqrt(2), UNIT),
    special("gammaln", math.lgamma, POSITIVE),
    special("i0", lambda x: bessel(0, x), ANY),
    special("i0e", lambda x: bessel(0, x) / math.exp(abs(x)), ANY),
    special("i1", lambda x: bessel(1, x), ANY),
    special("i1e", lambda x: bessel(1, x) / math.exp(abs(x)), ANY),
    special("log_ndtr", lambda x: math.log(NORMAL.cdf(x)), ANY),
    special("ndtri", NORMAL.inv_cdf, UNIT),
    Case(Polygamma(0), np.vectorize(digamma), [POSITIVE]),
    Case(Polygamma(2), lambda x: -2 * ((x + np.arange(3000)[:, None]) ** -3).sum(0), [POSITIVE]),
    Case(LogCumSumExp(1), running, [(2, 5)]),
    Case(LogCumSumExp(1, reverse=True), lambda x: running(x[:, ::-1])[:, ::-1], [(2, 5)]),
    Case(Solve(), lambda a, b: (np.linalg.inv(a) @ b, [0, 0]), [REGULAR, (3, 2)]),
    Case(
        lambda a, b: Solve().apply(a * 0, b),
        lambda a, b: (np.full((2, 3, 2), np.nan), [1, 1]),
        [In((2, 3, 3), differentiable=False), In((3, 2), differentiable=False)],
        "singular Solve",
    ),
    Case(
        lambda x: Cholesky().apply(MatMul(transpose_b=True)(x, x)),
        lambda x: (np.linalg.cholesky(x @ x.mT), [0, 0]),
        [REGULAR],
        "Cholesky",
    ),
    Case(lambda a: Cholesky().apply(a)[1], lambda a: np.array([2, 2]), [REGULAR], "failed Cholesky", gradient=False),
    Case(LogDeterminant(), lambda a: (np.sign(np.linalg.det(a)), np.log(np.abs(np.linalg.det(a)))), [REGULAR]),
]

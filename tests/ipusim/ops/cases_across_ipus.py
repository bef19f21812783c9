from ipusim.ops.across_ipus import IpuAllReduce
from poprep_collectives import Operator
from tests.ipusim.ops.harness import Case

CASES = [
    Case(IpuAllReduce((0, 1, 2)), lambda a, b, c: (a + b + c,) * 3, [(2, 3)] * 3),
    Case(IpuAllReduce((0, 1), Operator.MEAN), lambda a, b: ((a + b) / 2,) * 2, [(4,)] * 2),
    # Its gradient is an all-reduce by definition, which finite differences do not show.
    Case(IpuAllReduce((0, 1), forward=False), lambda a, b: (a, b), [(4,)] * 2, gradient=False),
]

from ipusim.ops.transfer import IpuCopy
from tests.ipusim.ops.harness import Case

CASES = [Case(IpuCopy(0, 1), lambda x: x, [(3,)])]

"""The kernels' shapes follow the CPU. LLVM can build any width on any CPU, so one machine tests them all."""

import subprocess
import sys
from pathlib import Path

import pytest

from ipusim.kernels.jit import vector_lanes

SCRIPT = """
import sys, pytest
from ipusim.kernels import jit
jit.vector_lanes = lambda: int(sys.argv[1])
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {vector_lanes()}))
@pytest.mark.slow
def test_the_kernels_of_other_cpus(lanes):
    files = [Path(__file__).with_name(name) for name in ("test_products.py", "test_formulas.py")]
    result = subprocess.run([sys.executable, "-c", SCRIPT, str(lanes), *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

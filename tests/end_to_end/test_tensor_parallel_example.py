import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

MPIRUN = Path(sysconfig.get_path("scripts")) / "mpirun"
EXAMPLE = [sys.executable, Path(__file__).parents[2] / "examples" / "tensor_parallel.py", "--steps", "40"]


@pytest.mark.slow
def test_one_process_and_two_ranks_learn_the_same_weights():
    alone, spread = (
        subprocess.check_output([*launcher, *EXAMPLE], text=True) for launcher in ([], [MPIRUN, "-n", "2"])
    )
    assert alone == spread
    assert float(alone.split("test accuracy ")[1].split(",")[0]) > 0.9

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXAMPLE = [sys.executable, Path(__file__).parents[2] / "examples" / "train_digits.py", "--epochs", "10"]


def test_all_three_ways_to_start_train_the_same_weights():
    launchers = [[], [SCRIPTS / "mpirun", "-n", "2"], [SCRIPTS / "poprun", "--num-instances=2", "--num-replicas=8"]]
    outputs = [subprocess.check_output([*launcher, *EXAMPLE], text=True) for launcher in launchers]
    ((digest, accuracy),) = {tuple(line.split()[-1] for line in output.splitlines()[-2:]) for output in outputs}
    assert len(digest) == 16
    assert float(accuracy.removesuffix("%")) >= 95


def test_a_replica_count_that_is_no_power_of_two():
    command = [*EXAMPLE, "--replicas", "6", "--epochs", "1"]
    alone, spread = (
        subprocess.check_output([*launcher, *command]) for launcher in ([], [SCRIPTS / "mpirun", "-n", "3"])
    )
    assert b"digest" in alone
    assert spread == alone

"""Jobs on hosts that share neither a network stack nor a working folder. `hosts.sh` makes them."""

import ast
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from poprep_launch.mpiexec import find_mpiexec
from tests.jobs import POPRUN, run

SCRIPT = Path(__file__).with_name("hosts.sh")
NETWORK = ["unshare", "--map-root-user", "--net", "--mount", SCRIPT]
HOSTS = ["10.0.0.1", "10.0.0.2"]
HYDRA = ["-launcher", "rsh", "-launcher-exec", str(SCRIPT), "-iface", "eth0"]
ENVIRONMENT = {
    "PATH": os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"]),
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "eth0",
}
PROGRAM = """
import hashlib, os, socket, sys
import numpy as np, popdist, poprep, popxl
from popxl.ops import collectives

def make_session(seed):
    rng, ir = np.random.default_rng(seed), popxl.Ir("popdist" if popdist.isPopdistEnvSet() else 4)
    with ir.main_graph:
        own = ir.replica_grouping(group_size=1)
        parts = popxl.variable(rng.standard_normal((4, 40_000), np.float32), name="parts", replica_grouping=own)
        weight, shard = popxl.replica_sharded_variable(rng.standard_normal(40_000, np.float32), name="weight")
        shard += collectives.replicated_reduce_scatter(parts, configure_output_for_replicated_tensor_sharding=True)
        parts += popxl.ops.tanh(collectives.replicated_all_gather(shard))
    return popxl.Session(ir, "ipu_hw"), [parts, weight]

def train(session, variables):
    session.run()
    return hashlib.sha256(b"".join(session.get_tensor_data(x).tobytes() for x in variables)).hexdigest()

session, variables = make_session(seed=0)
with session:
    session.run()
    poprep.save_checkpoint(session, "state.h5", {"step": 1})
    onward = train(session, variables)
session, variables = make_session(seed=1)
assert poprep.load_checkpoint(session, "state.h5") == {"step": 1}
with session:
    resumed = train(session, variables)
sys.stdout.write(f"{(socket.gethostname(), os.listdir(), onward, resumed)}\\n")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "train.py").write_text(PROGRAM)
    if not shutil.which("unshare") or find_mpiexec().is_open_mpi:
        pytest.skip("needs unshare, and MPICH's launcher")
    trial = [*NETWORK, SCRIPT, HOSTS[0], "true"]
    made = subprocess.run(trial, cwd=tmp_path / "work", env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if made.returncode:
        pytest.skip(f"cannot make network namespaces: {made.stderr}")
    return tmp_path / "work"


def results(launcher, folder):
    job = run([*launcher, sys.executable, folder.parent / "train.py"], ENVIRONMENT, cwd=folder)
    assert job.returncode == 0, job.stdout + job.stderr
    return sorted(map(ast.literal_eval, job.stdout.splitlines()))


@pytest.mark.parametrize("launcher", ["mpirun", "poprun"])
@pytest.mark.slow
def test_a_job_saves_and_restores_with_no_shared_folder(launcher, folder):
    if launcher == "mpirun":
        words = find_mpiexec().command(2, HOSTS, HYDRA)
    else:
        words = [*POPRUN, "--num-instances=2", "--num-replicas=4", f"--host={','.join(HOSTS)}", "--tag-output=no"]
        words += [f"--mpi-global-args={shlex.join(HYDRA)}"]
    together = results([*NETWORK, *words], folder)
    ((_, _, digest, _),) = results([], folder)
    assert together == [(HOSTS[0], ["state.h5"], digest, digest), (HOSTS[1], [], digest, digest)]

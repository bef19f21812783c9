"""Each distributed mistake ends the job with its cause and a non-zero status, and leaves no process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import OPEN_MPI, launcher_words, needs_open_mpi, run

PROGRAM = Path(__file__).with_name("mistakes.py")

on_both_launchers = pytest.mark.parametrize("launcher", ["mpirun", "poprun"])


def failure(launcher, *arguments, env=None):
    """Return the failed job's output, without poprun's tags."""
    job = run([*launcher_words(launcher, env=env), sys.executable, PROGRAM, *arguments], env)
    assert job.returncode != 0, job.stderr
    return re.sub(r"\[1,\d]<\w+>:", "", job.stdout + job.stderr)


def line_of(text):
    (number,) = (n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if text in line)
    return f"{PROGRAM}:{number}"


@on_both_launchers
def test_ranks_build_different_programs(launcher):
    output, use = failure(launcher, "other_programs"), line_of("held += ops.collectives")
    heading = "In session creation, variable 'w' differs between ranks:\n"
    assert f"{heading}  rank 0: float32[2] at {use}\n  rank 1: float32[3] at {use}\n" in output
    assert f"{heading}  rank 0: float32[2] at {use}\n  rank 1: float16[2] at {use}\n" in output
    assert "the grouping of variable 'w' differs between ranks:" in output
    assert re.search(rf"rank 0: .* = Add.* at {re.escape(use)}\n  rank 1: .* = Mul.* at {re.escape(use)}", output)


@on_both_launchers
def test_ranks_set_different_options(launcher):
    pattern = r"the option enableStochasticRounding differs between ranks:\n  rank 0: False at .*\n  rank 1: True at "
    assert re.search(pattern + re.escape(str(PROGRAM)), failure(launcher, "other_option"))


@on_both_launchers
def test_one_rank_reads_sharded_weights(launcher):
    output = failure(launcher, "lone_read")
    assert f"rank 0: run 2 at {line_of('lambda x=1: session.run')}" in output
    assert f"rank 1: a transfer of weights to the host at {line_of('lone_read: reads')}" in output


@on_both_launchers
def test_one_rank_saves(launcher, tmp_path):
    output = failure(launcher, "lone_save", tmp_path / "model.onnx")
    assert "The ranks are in different calls" in output
    assert re.search(rf"rank 1: .* at {re.escape(line_of('lone_save: saves'))}", output)


@on_both_launchers
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("extra_run", ["Rank 0 left the job after 3 runs. Rank 1 is in run 4 at"]),
        ("exits 0", ["Rank 1 left the job after 1 run. Rank 0 is in run 2 at"]),
        ("exits_before_mpi 0", ["Rank 1 left the job after 0 runs, before MPI had started"]),
        ("exception", ["rank 1 of 2 failed", "in train", "KeyError: 'missing'"]),
        ("exception_before_mpi", ["rank 1 of 2 failed", "ValueError: no data here"]),
        ("exception_in_callback", ["rank 1 of 2 failed", "in give", "OSError: the loader broke"]),
        ("stuck", ["for rank 1 in the handshake of a session call. The job ends after 1 s", "raise POPREP_TIMEOUT"]),
        ("stuck_before_mpi", ["for rank 1 in the start of MPI", "raise POPREP_TIMEOUT (now 1 s)"]),
        ("too_many_replicas", ["65537", "1 to 65,536"]),
    ],
)
def test_the_job_ends_with_the_cause(launcher, arguments, expected):
    output = failure(launcher, *arguments.split())
    assert [text for text in expected if text not in output] == [], output


@on_both_launchers
def test_a_rank_is_killed(launcher):
    assert "signal 9" in failure(launcher, "killed")


@on_both_launchers
def test_a_slow_rank_is_named_and_survives(launcher):
    job = run([*launcher_words(launcher), sys.executable, PROGRAM, "slow"])
    assert job.returncode == 0, job.stderr
    assert re.search(r"Rank 0 has waited \d+ s for rank 1 in .* The job ends after 1800 s", job.stderr)


@pytest.mark.parametrize("mistake", ["divergent_branch", "divergent_loop"])
@pytest.mark.slow
def test_divergence_around_a_collective_gets_one_message_on_any_layout(mistake):
    alone = subprocess.run([sys.executable, PROGRAM, mistake], capture_output=True, text=True).stderr
    message = alone.splitlines()[-1]
    assert re.search(f"the collective AllReduce.* at {re.escape(line_of(mistake + ': reduces'))}", message)
    assert "true on replicas [0, 1, 2] and false on replicas [3]" in message
    assert message in failure("mpirun", mistake)
    assert message in failure("poprun", mistake)


@pytest.mark.parametrize(
    ("mistake", "tensor"),
    [("other_weights", "variable 'w'"), ("other_inputs", "input 'x'"), ("one_other_element", "input 'x'")],
)
def test_spread_ranks_pass_different_data(mistake, tensor):
    output = failure("mpirun", mistake)
    assert f"{tensor} differs between ranks" in output
    assert "np.random.seed(0)" in output and "torch.manual_seed(0)" in output


def test_instances_start_from_different_weights():
    output = failure("poprun", "other_weights")
    assert "different values of a replicated weight, 'w': replicas [2, 3] differ" in output


@on_both_launchers
def test_a_tensor_cannot_fit(launcher):
    figures = "is float32[4194304, 4194304], which takes 65,536.0 GiB (70,368,744,177,664 bytes), but this host has"
    assert f" at {line_of('huge_tensor: multiplies')} {figures}" in failure(launcher, "huge_tensor")


@needs_open_mpi
@on_both_launchers
def test_the_launcher_belongs_to_another_library(launcher):
    output = failure(launcher, "slow", env=OPEN_MPI | {"POPREP_MPIEXEC": "", "MPI4PY_MPIABI": "openmpi"})
    assert "(Hydra) started 2 ranks, but this process's MPI library (Open MPI) sees 1" in output
    assert "Use the mpirun that came with this library" in output


@needs_open_mpi
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("extra_run", "Rank 0 left the job after 3 runs"), ("exception", "KeyError: 'missing'")],
)
@pytest.mark.slow
def test_open_mpi_ends_the_job_too(arguments, expected):
    assert expected in failure("mpirun", arguments, env=OPEN_MPI)


@on_both_launchers
def test_a_pytest_test_fails_on_one_rank(launcher, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from mpi4py import MPI\n"
        "def test_ranks():\n"
        "    print('captured text')\n"
        "    assert MPI.COMM_WORLD.rank == 0\n"
        "    MPI.COMM_WORLD.Barrier()\n"
    )
    pytest_words = [sys.executable, "-m", "pytest", "-p", "poprep.testing.plugin", "-p", "no:cacheprovider"]
    job = run([*launcher_words(launcher), *pytest_words], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, cwd=tmp_path)
    assert job.returncode != 0
    for text in ("rank 1 of 2 failed", "FAILED test_it.py::test_ranks", "assert 1 == 0", "captured text"):
        assert text in job.stderr

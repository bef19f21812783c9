"""Real jobs. Most run `sh`, which starts faster than a session."""

import random
import sys
import zlib
from pathlib import Path

import pytest

from tests.jobs import POPRUN, on_both_libraries, run, started

TWO = [*POPRUN, "--num-instances=2", "--num-replicas=6"]
TWO_LOOPBACK_HOSTS = ["--host=127.0.0.[1-2]", "--mpi-global-args=-launcher fork -iface lo"]
ON_SECOND = 'test "$POPDIST_REPLICA_INDEX_OFFSET" = 3'


def lines(text):
    return sorted(text.splitlines())


@on_both_libraries
def test_instances_get_their_variables_and_tagged_output(library):
    script = "env | grep -E '^(POPDIST_|POPLAR_TARGET|POPART_CACHE|MINE|OURS)'; printf 'no newline' >&2"
    options = [
        *("--ipus-per-replica=2", "--num-ilds=2", "--executable-cache-path=/cache"),
        *("--mpi-global-args=--allow-run-as-root --tag-output", "--mpi-local-args=-x 'OURS=a b'"),
        "--instance-mpi-local-args=1:-x MINE=1",
    ]
    job = run([*TWO, *options, "sh", "-c", script], library)
    common = [
        *("OURS=a b", "POPART_CACHE_DIR=/cache", 'POPLAR_TARGET_OPTIONS={"ipuLinkDomainSize": "6"}'),
        *("POPDIST_NUM_TOTAL_REPLICAS=6", "POPDIST_NUM_LOCAL_REPLICAS=3", "POPDIST_NUM_IPUS_PER_REPLICA=2"),
        "POPDIST_UNIFORM_REPLICAS_PER_INSTANCE=1",
    ]
    expected = [
        f"[1,{i}]<stdout>:{line}"
        for i in range(2)
        for line in [*common, f"POPDIST_REPLICA_INDEX_OFFSET={3 * i}", f"POPDIST_LOCAL_INSTANCE_INDEX={i}"]
    ]
    assert lines(job.stdout) == sorted([*expected, "[1,1]<stdout>:MINE=1"])
    assert lines(job.stderr) == ["[1,0]<stderr>:no newline", "[1,1]<stderr>:no newline"]
    assert job.returncode == 0


@on_both_libraries
def test_heavy_output_keeps_whole_lines(library):
    job = run([*TWO, sys.executable, "-c", "for n in range(100): print(n, 'é' * 3000)"], library)
    assert lines(job.stdout) == sorted(f"[1,{i}]<stdout>:{n} {'é' * 3000}" for i in range(2) for n in range(100))


def test_arguments_and_stdin_reach_the_program_unchanged():
    job = run([*POPRUN, "--tag-output=no", "sh", "-c", 'cat; printf "<%s>" "$@"', "sh", ":", "$HOME *", ""], input="in")
    assert job.stdout == "in<:><$HOME *><>"


@on_both_libraries
def test_a_command_as_long_as_the_system_allows_reaches_the_program(library):
    rng = random.Random(0)
    names = [f"data/{rng.randbytes(20).hex()}.npz" for _ in range(10_000)]  # 500 KB that hardly compress.
    script = "import sys, zlib; print(zlib.crc32(' '.join(sys.argv[1:]).encode()))"
    job = run([*TWO, "--tag-output=no", sys.executable, "-S", "-c", script, *names], library)
    assert job.stdout.split() == [str(zlib.crc32(" ".join(names).encode()))] * 2, job.stderr


def test_a_prompt_shows_before_its_line_ends():
    with started([*POPRUN, "sh", "-c", 'printf "name? "; read name; echo "$name"']) as job:
        assert job.stdout.read(20) == "[1,0]<stdout>:name? "
        assert job.communicate("ada\n")[0] == "ada\n"


def test_hidden_instances_are_saved_to_files_and_shown_only_if_they_fail(tmp_path):
    options = ["--only-output-from-instance=0", f"--mpi-global-args=--output-filename {tmp_path}"]
    job = run([*TWO, *options, "sh", "-c", "echo out; echo err >&2"])
    assert (job.stdout, job.stderr) == ("[1,0]<stdout>:out\n", "[1,0]<stderr>:err\n")
    assert (tmp_path / "1/rank.1/stdout").read_text() == "out\n"
    job = run([*TWO, *options, "sh", "-c", f"if {ON_SECOND}; then echo why >&2; exit 1; fi"])
    assert job.stderr == "[1,1]<stderr>:why\npoprun: Instance 1 exited with status 1, so the job has ended.\n"


@on_both_libraries
@pytest.mark.parametrize(("ending", "status"), [("exit 3", 3), ("kill -KILL $$", 137)])
def test_the_first_failure_ends_the_job_and_gives_its_status(library, ending, status):
    job = run([*TWO, "sh", "-c", f"sleep 600 & if {ON_SECOND}; then {ending}; fi; wait"], library)
    assert job.returncode == status


def test_a_rank_that_vanishes_with_status_0_is_a_failure():
    script = "import os; from mpi4py import MPI; MPI.COMM_WORLD.rank and os._exit(0); MPI.COMM_WORLD.Barrier()"
    job = run([*TWO, sys.executable, "-c", script])
    assert job.returncode != 0
    assert "before instance 0 finished" in job.stderr


def test_killing_poprun_ends_the_job():
    with started([*TWO, "sh", "-c", "echo ready; sleep 600"]) as job:
        assert "ready" in job.stdout.readline()
        job.kill()


def test_hosts_share_the_instances_evenly():
    script = "echo $POPDIST_REPLICA_INDEX_OFFSET $POPDIST_LOCAL_INSTANCE_INDEX"
    job = run([*POPRUN, "--num-instances=4", "--num-replicas=4", *TWO_LOOPBACK_HOSTS, "sh", "-c", script])
    assert lines(job.stdout) == [f"[1,{i}]<stdout>:{i} {i % 2}" for i in range(4)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the loopback interface's counter in /sys")
def test_a_job_runs_through_the_network_path(tmp_path):
    (tmp_path / "job.py").write_text(
        "from pathlib import Path\n"
        "import numpy as np, popxl\n"
        "sent = lambda: int(Path('/sys/class/net/lo/statistics/tx_bytes').read_text())\n"
        "ir = popxl.Ir(replication='popdist')\n"
        "with ir.main_graph:\n"
        "    own = ir.replica_grouping(group_size=1)\n"
        "    x = popxl.variable(np.arange(6, dtype='f4').repeat(1 << 20).reshape(6, -1), replica_grouping=own)\n"
        "    total = popxl.variable(np.zeros(1 << 20, 'f4'))\n"
        "    popxl.ops.add_(total, popxl.ops.collectives.replicated_all_reduce(x))\n"
        "with popxl.Session(ir, 'ipu_hw') as session:\n"
        "    before = sent()\n"
        "    session.run()\n"
        "    print(np.unique(session.get_tensor_data(total)), sent() - before > 4 << 20)\n"
    )
    tcp = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    job = run([*TWO, *TWO_LOOPBACK_HOSTS, sys.executable, tmp_path / "job.py"], tcp)
    assert lines(job.stdout) == [f"[1,{i}]<stdout>:[15.] True" for i in range(2)], job.stderr


def test_the_example_learns_the_same_weights_on_any_number_of_instances():
    example = Path(__file__).parents[2] / "examples/poprun_job.py"
    outputs = [
        run([*POPRUN, f"--num-instances={n}", "--num-replicas=2", sys.executable, example]).stdout for n in (1, 2)
    ]
    alone, shared = ([line for line in output.splitlines() if "weights" in line] for output in outputs)
    assert alone == shared
    (line,) = shared
    weights = line.removeprefix("[1,0]<stdout>:weights:").strip(" []").split()
    assert list(map(float, weights)) == pytest.approx([1, -2, 3, 0.5], abs=1e-4)

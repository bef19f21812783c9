import re

import pytest

from poprep_launch.errors import LaunchError
from poprep_launch.lists import expand_hosts
from poprep_launch.mpiargs import translate
from poprep_launch.mpiexec import Mpiexec, find_mpiexec
from poprep_launch.options import parse_options
from poprep_launch.poprun import main


def test_options_end_at_the_program():
    words = "--num-replicas 8 --num-instances=2 -H a -Hb --mpi-global-args --tag-output python x.py --num-replicas 3"
    options = parse_options(words.split())
    assert (options.num_replicas, options.num_instances, options.host) == (8, 2, ["a", "b"])
    assert options.mpi_global_args == ["--tag-output"]
    assert options.command == ["python", "x.py", "--num-replicas", "3"]


@pytest.mark.parametrize(
    ("words", "value"),
    [("", True), ("=yes", True), (" On", True), (" no", False), ("=0", False), (" --", True), (" -vv", True)],
)
def test_a_switch_takes_an_answer_or_none(words, value):
    options = parse_options(f"--print-topology{words} python".split())
    assert (options.print_topology, options.command) == (value, ["python"])


def test_hardware_options_are_accepted():
    words = (
        "--vv --vipu-server-host server --vipu-partition=p --vipu-anything 3 --update-partition=yes --num-ilds 1 "
        "--reset-partition no --remove-partition --sync-type=ST_POD_NATIVE_DEFAULT --offline-mode=on --num-instance 2 x"
    )
    options = parse_options(words.split())
    assert (options.verbose, options.num_instances, options.command) == (2, 2, ["x"])


@pytest.mark.parametrize(
    "text",
    [
        "num-replicas=8\nhost=a,b\nmpi-local-args=-x A=1\nprint-topology=yes",
        "\ufeff# A job\r\n\r\n[poprun]\r\nnum-replicas = 8  # all\r\nhost = a,b\r\nmpi-local-args = '-x A=1'\r\n"
        "print-topology  # to check\r\n",
        '  --num-replicas 8 \\\n  --host=a,b \\\n  --mpi-local-args="-x A=1" \\\n  --print-topology \\\n',
        "NUM_REPLICAS:\t8\nHost: a,b\nmpi_local_args: -x A=1\nprint_topology: True\n",
    ],
)
def test_config_files_as_people_save_them(tmp_path, text):
    (tmp_path / "job").write_bytes(text.encode())
    options = parse_options(["--import-config", str(tmp_path / "job")])
    assert (options.num_replicas, options.host, options.mpi_local_args) == (8, ["a,b"], ["-x A=1"])
    assert options.print_topology is True


def test_the_command_line_overrides_a_config_file(tmp_path):
    (tmp_path / "job").write_text("num-replicas=8\nnum-instances=4\nhost=a,b")
    options = parse_options(["--num-instances=1", "-H", "c", f"--import-config={tmp_path / 'job'}"])
    assert (options.num_replicas, options.num_instances, options.host) == (8, 1, ["c"])


@pytest.mark.parametrize("value", ["-x A=1", """-x A="it's # 1" -x 'B=2'""", "'quoted'", '"a" #b" # c', ""])
def test_an_exported_config_reads_back(tmp_path, value):
    path = tmp_path / "job"
    parse_options(["--num-replicas", "4", "--mpi-local-args", value, "--export", str(path)])
    options = parse_options(["--import-config", str(path)])
    assert (options.num_replicas, options.mpi_local_args, options.export_config) == (4, [value], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nnum-replicas = eight", "line 2: argument --num-replicas: 'eight' is not a whole number"),
        (b"replicas = 8", "line 1: unrecognized arguments: --replicas=8"),
        (b'{"num-replicas": 8}', "is not of the form option = value"),
        (b"import-config = other", "cannot import or export another"),
        ("num-replicas = 8".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    (tmp_path / "job").write_bytes(content)
    with pytest.raises(LaunchError, match=re.escape(message)):
        parse_options(["--import-config", str(tmp_path / "job")])


def test_host_lists():
    assert expand_hosts("host[0-2,4], b,") == ["host0", "host1", "host2", "host4", "b"]
    assert expand_hosts("r[1-2]n[09-10]") == ["r1n09", "r1n10", "r2n09", "r2n10"]


def test_open_mpi_arguments_are_translated_for_hydra(monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    texts = ["--allow-run-as-root --mca btl self --tag-output \\\n--bind-to core", "-x 'A=1 2' -x PASSED -x UNSET_NAME"]
    hydra, open_mpi = translate(texts, is_open_mpi=False), translate(texts, is_open_mpi=True)
    assert hydra.variables == open_mpi.variables == {"A": "1 2", "PASSED": "on"}
    assert " ".join(Mpiexec("m", False).command(4, ["a", "b"], hydra.words)) == "m --bind-to core -hosts a:2,b:2 -n 4"
    assert " ".join(Mpiexec("m", True).command(4, ["a", "b"], open_mpi.words, ["V"])) == (
        "m --allow-run-as-root --mca btl self --bind-to core -H a:2,b:2 --oversubscribe -x V -n 4"
    )


def test_a_missing_launcher_is_named():
    with pytest.raises(LaunchError, match="POPREP_MPIEXEC is '/nowhere/mpiexec'"):
        find_mpiexec({"POPREP_MPIEXEC": "/nowhere/mpiexec"})


def exit_status(words):
    with pytest.raises(SystemExit) as caught:
        main(words)
    return caught.value.code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num-replicas 6 --num-instances 4 true", "6 replicas evenly over 4 instances: 6 = 4 x 1 + 2"),
        ("--num-replicas 3 --num-instances 3 -H 127.0.0.[1-2] true", "3 instances evenly over 2 hosts"),
        ("--num-replicas 4 --num-ilds 3 true", "4 IPUs evenly over 3 IPU-Link domains"),
        ("--num-replicas 65537 true", "at most 65,536"),
        ("--num-instances 0 true", "'0' is not a whole number of at least 1"),
        ("--only-output-from-instance 1 true", "names instance 1, but the last one is 0"),
        ("--instance-mpi-local-args=0:--bind-to true", "only the form '0:-x NAME=value'"),
        ("--mpi-global-args=-np true", "Use its option --num-instances"),
        ("--mpi-local-args=-x true", "-x needs 1 value"),
        ("--mpi-local-args=' true", "no closing quotation"),
        ("--offline-mode=maybe true", "'maybe' is none of yes"),
        ("-H 127.0.0.1:2", "without slot counts"),
        ("-H -option", "is not a host name"),
        ("-H a,a", "names a more than once"),
        ("-H n[3-1]", "nor a rising range"),
        ("-H n[0-99999999999]", "more than 65,536 items"),
        ("--import-config /nowhere true", "Cannot read the config file /nowhere"),
        ("--replicas 2 true", "unrecognized arguments"),
        ("train.py", "write: python train.py"),
        ("--num-replicas 2", "There is no program to run"),
    ],
)
def test_bad_requests_are_refused_before_launch(capsys, monkeypatch, words, message):
    monkeypatch.setattr("poprep_launch.poprun.Supervisor", None)
    assert exit_status(words.split()) == 2
    assert message in capsys.readouterr().err


def test_topology(capsys):
    words = "--print-topology --num-replicas 8 --num-instances 4 --ipus-per-replica 2 -H n[1-2]"
    assert exit_status(words.split()) == 0
    assert capsys.readouterr().out == (
        "host  instance  replicas  IPUs\n"
        "n1    0         0-1       0-3\n"
        "n1    1         2-3       4-7\n"
        "n2    2         4-5       8-11\n"
        "n2    3         6-7       12-15\n"
    )

"""The `poprun` command."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from poprep_collectives import settings
from poprep_collectives.launcher import SUPERVISED_VARIABLE
from poprep_launch import instance
from poprep_launch.errors import LaunchError
from poprep_launch.lists import expand_hosts, expand_numbers
from poprep_launch.mpiargs import MpiArguments, translate
from poprep_launch.mpiexec import find_mpiexec, outside_any_job, slurm_variables
from poprep_launch.options import parse_options
from poprep_launch.output import Output
from poprep_launch.supervisor import Supervisor
from poprep_launch.topology import Topology


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run poprun with `argv`, by default the command line, and exit with the job's status."""
    try:
        sys.exit(_run(parse_options(sys.argv[1:] if argv is None else argv)))
    except LaunchError as error:
        print(f"poprun: error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # As in `poprun ... | head`. The job has been ended, and a flush would fail again.
        os._exit(128 + signal.SIGPIPE)


def _run(options: Namespace) -> int:
    hosts = tuple(expand_hosts(",".join(options.host)))
    topology = Topology(options.num_replicas, options.num_instances, options.ipus_per_replica, options.num_ilds, hosts)
    if options.print_topology:
        print(topology.table(), flush=True)
    if not options.command:
        if options.print_topology or options.export_config:
            return 0
        raise LaunchError("There is no program to run. Try: poprun --num-instances 2 --num-replicas 4 python train.py")

    mpiexec = find_mpiexec()
    arguments = translate([*options.mpi_global_args, *options.mpi_local_args], mpiexec.is_open_mpi)
    _check_program(options.command[0], topology, arguments)
    variables = mpiexec.variables | _popdist_variables(options, topology, arguments)
    plan = {
        "command": options.command,
        "rank_variables": mpiexec.rank_variables,
        "local_replicas": topology.local_replicas,
        "variables": arguments.variables | variables,
        "instance_variables": _instance_variables(options.instance_mpi_local_args, topology),
    }
    carried = instance.plan_variables(plan)
    command = [*mpiexec.command(topology.instances, hosts, arguments.words, list(carried)), *instance.COMMAND]
    output = _output(options, topology, arguments)
    if options.verbose:
        notes = [f"running {shlex.join(options.command)} through {shlex.join(command)}"]
        notes += [f"only Open MPI needs {shlex.join(arguments.dropped)}"] if arguments.dropped else []
        notes += [f"{name}={value}" for name, value in variables.items()] if options.verbose > 1 else []
        output.announce("".join(f"poprun: {note}\n" for note in notes).encode(errors="replace"))
    supervisor = Supervisor(topology.instances, output, options.grace_period, mpiexec.is_open_mpi)
    slurm = slurm_variables(os.environ, stays_here=not hosts and os.environ.get("SLURM_JOB_NUM_NODES") == "1")
    return supervisor.run(command, slurm | outside_any_job(os.environ) | carried)


def _check_program(program: str, topology: Topology, arguments: MpiArguments) -> None:
    runs_here = not topology.hosts and not {"-wdir", "--wdir"} & set(arguments.words)
    if runs_here and not shutil.which(program, path=arguments.variables.get("PATH")):
        remedy = f" To run a script, write: python {program}" if program.endswith(".py") else ""
        raise LaunchError(f"{program!r} is neither an executable file nor a program on PATH.{remedy}")


def _popdist_variables(options: Namespace, topology: Topology, arguments: MpiArguments) -> dict[str, str]:
    """The variables that are the same on every instance."""
    variables = {
        settings.TOTAL_REPLICAS.name: str(topology.replicas),
        settings.LOCAL_REPLICAS.name: str(topology.local_replicas),
        settings.IPUS_PER_REPLICA.name: str(topology.ipus_per_replica),
        settings.UNIFORM_REPLICAS.name: "1",
        SUPERVISED_VARIABLE: "1",
    }
    defaults = {
        settings.POPLAR_TARGET_OPTIONS.name: json.dumps(
            {"ipuLinkDomainSize": str(topology.ipus // topology.link_domains)}
        ),
        "PYTHONUNBUFFERED": "1",  # Otherwise an instance that is ended loses its last lines.
    }
    variables |= {name: arguments.variables.get(name, os.environ.get(name, text)) for name, text in defaults.items()}
    if options.executable_cache_path:
        folder = os.path.abspath(os.path.expanduser(options.executable_cache_path))
        variables |= {settings.POPART_CACHE_DIR.name: folder, settings.POPXL_CACHE_DIR.name: folder}
    return variables


def _instance_variables(texts: Sequence[str], topology: Topology) -> dict[int, dict[str, str]]:
    variables: dict[int, dict[str, str]] = {}
    for text in texts:
        which, colon, words = text.partition(":")
        arguments = translate([words], is_open_mpi=True)
        if not colon or arguments != MpiArguments(variables=arguments.variables):
            raise LaunchError(f"--instance-mpi-local-args is {text!r}. It takes only the form '0:-x NAME=value'.")
        for index in _instances(which, "--instance-mpi-local-args", topology):
            variables.setdefault(index, {}).update(arguments.variables)
    return variables


def _output(options: Namespace, topology: Topology, arguments: MpiArguments) -> Output:
    shown = _instances(",".join(options.only_output_from_instance), "--only-output-from-instance", topology)
    folder = Path(arguments.output_folder) if arguments.output_folder else None
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"Cannot make the folder {folder} for --output-filename: {error.strerror}.") from None
    everyone = range(topology.instances)
    return Output(shown or everyone, options.tag_output, arguments.timestamps, arguments.merge_stderr, folder)


def _instances(text: str, option: str, topology: Topology) -> set[int]:
    indices = set(map(int, expand_numbers(text, option)))
    if indices and max(indices) >= topology.instances:
        raise LaunchError(f"{option} names instance {max(indices)}, but the last one is {topology.instances - 1}.")
    return indices

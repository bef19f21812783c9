"""Starting a program for `poprep report`, and collecting the report of its first session."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ipusim.devices import System, default_system, describe_system
from ipusim.errors import popart_exception
from poprep.host.weightless import REQUEST_VARIABLE
from poprep.reports.figures import Figures
from poprep.reports.request import ERROR_FILE, FIGURES_FILE, REQUEST_FILE, Outputs
from poprep_collectives import settings

_LAUNCHERS = ("poprun", "mpirun", "mpiexec", "srun")


def popdist_variables(replicas: int | None, ipus_per_replica: int | None, system: System | None) -> dict[str, str]:
    """Return the variables that poprun would give a single instance with all the replicas."""
    variables = {settings.IPUS_PER_REPLICA.name: str(ipus_per_replica)} if ipus_per_replica else {}
    if replicas:
        ipus = replicas * (ipus_per_replica or 1)
        target = json.dumps({"ipuLinkDomainSize": str(min(ipus, (system or default_system(ipus)).domain_ipus))})
        variables |= {
            settings.TOTAL_REPLICAS.name: str(replicas),
            settings.LOCAL_REPLICAS.name: str(replicas),
            settings.REPLICA_OFFSET.name: "0",
            settings.LOCAL_INSTANCE.name: "0",
            settings.UNIFORM_REPLICAS.name: "1",
            settings.POPLAR_TARGET_OPTIONS.name: os.environ.get(settings.POPLAR_TARGET_OPTIONS.name, target),
        }
    return variables


def figures_of_command(
    command: Sequence[str], system: System | None, outputs: Outputs, variables: Mapping[str, str]
) -> Figures:
    """Run `command` until it makes a session, and return that session's figures. What it prints goes to stderr."""
    if Path(command[0]).name in _LAUNCHERS:
        raise popart_exception(
            f"A report needs one process, however large the job. Leave out {command[0]} and its options, and give "
            "poprep report --replicas N (and --ipus-per-replica N) if the program reads them from popdist."
        )
    # A built-in system goes by name, so that the page can still cite its sources.
    choice = system and (system.name if system.chip.sources else describe_system(system))
    request = {"name": shlex.join(command), "system": choice, "outputs": outputs}
    with tempfile.TemporaryDirectory(prefix="poprep-report-") as name:
        folder = Path(name)
        (folder / REQUEST_FILE).write_text(json.dumps(request))
        status = run_command(command, {**variables, REQUEST_VARIABLE: name}, stdout=2)
        if (folder / ERROR_FILE).exists():
            raise popart_exception((folder / ERROR_FILE).read_text(encoding="utf-8"))
        if (folder / FIGURES_FILE).exists():
            return dict(json.loads((folder / FIGURES_FILE).read_bytes()))
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    raise popart_exception(
        f"`{request['name']}` {how} before it made a session, so there is nothing to report. It must get as far as a "
        "PopART session, a popxl.Session or a PopTorch compilation, with poprep installed for its Python."
    )


def run_command(command: Sequence[str], variables: Mapping[str, str], stdout: int | None = None) -> int:
    """Run a user's command with more environment variables, and return its status."""
    try:
        return subprocess.run(command, env={**os.environ, **variables}, stdout=stdout, check=False).returncode
    except OSError as error:
        raise popart_exception(
            f"Cannot run '{command[0]}': {error.strerror}. After -- give a whole command, such as: python train.py"
        ) from None

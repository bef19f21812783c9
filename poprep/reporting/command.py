"""Reporting on a whole program: `poprep report` starts it, and its first session writes the report and exits.

The two processes share a folder, which `REQUEST_VARIABLE` names.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ipusim.devices import default_system, find_system
from ipusim.errors import popart_exception
from poprep.reporting.figures import Figures
from poprep.reporting.reports import report_on_core
from poprep.reporting.saved import FIGURES_FILE, Outputs, write_outputs
from poprep.session import SessionCore
from poprep.weightless import REQUEST_VARIABLE

_REQUEST_FILE, _ERROR_FILE = "request.json", "error.txt"
_LAUNCHERS = ("poprun", "mpirun", "mpiexec", "srun")
_STOPPED = 3
"""The program's exit status. It is not 0, so that a shell script does not go on as if training had ended."""


def popdist_variables(replicas: int | None, ipus_per_replica: int | None) -> dict[str, str]:
    """Return the variables that poprun would give a single instance with all the replicas."""
    variables = {"POPDIST_NUM_IPUS_PER_REPLICA": str(ipus_per_replica)} if ipus_per_replica else {}
    if replicas:
        ipus = replicas * (ipus_per_replica or 1)
        target = json.dumps({"ipuLinkDomainSize": str(min(ipus, default_system(ipus).domain_ipus))})
        variables |= {
            "POPDIST_NUM_TOTAL_REPLICAS": str(replicas),
            "POPDIST_NUM_LOCAL_REPLICAS": str(replicas),
            "POPDIST_REPLICA_INDEX_OFFSET": "0",
            "POPDIST_LOCAL_INSTANCE_INDEX": "0",
            "POPDIST_UNIFORM_REPLICAS_PER_INSTANCE": "1",
            "POPLAR_TARGET_OPTIONS": os.environ.get("POPLAR_TARGET_OPTIONS", target),
        }
    return variables


def figures_of_command(
    command: Sequence[str], system: str | None, outputs: Outputs, variables: Mapping[str, str]
) -> Figures:
    """Run `command` until it makes a session, and return that session's figures. What it prints goes to stderr."""
    if Path(command[0]).name in _LAUNCHERS:
        raise popart_exception(
            f"A report needs one process, however large the job. Leave out {command[0]} and its options, and give "
            "poprep report --replicas N (and --ipus-per-replica N) if the program reads them from popdist."
        )
    request = {"name": shlex.join(command), "system": system and find_system(system).name, "outputs": outputs}
    with tempfile.TemporaryDirectory(prefix="poprep-report-") as name:
        folder = Path(name)
        (folder / _REQUEST_FILE).write_text(json.dumps(request))
        status = _run(command, {**os.environ, **variables, REQUEST_VARIABLE: name})
        if (folder / _ERROR_FILE).exists():
            raise popart_exception((folder / _ERROR_FILE).read_text(encoding="utf-8"))
        if (folder / FIGURES_FILE).exists():
            return dict(json.loads((folder / FIGURES_FILE).read_bytes()))
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    raise popart_exception(
        f"`{request['name']}` {how} before it made a session, so there is nothing to report. It must get as far as a "
        "PopART session, a popxl.Session or a PopTorch compilation, with poprep installed for its Python."
    )


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        return subprocess.run(command, env=environment, stdout=2, check=False).returncode
    except OSError as error:
        raise popart_exception(
            f"Cannot run '{command[0]}': {error.strerror}. After -- give a whole command, such as: python train.py"
        ) from None


def report_and_exit(core: SessionCore) -> NoReturn:
    """Write the files that `poprep report` asked for, and end this process."""
    folder = Path(os.environ[REQUEST_VARIABLE])
    request = json.loads((folder / _REQUEST_FILE).read_text())
    # A shell script may start several programs. The first one counts.
    if not (folder / FIGURES_FILE).exists() and not (folder / _ERROR_FILE).exists():
        try:
            report = report_on_core(core, request["system"], request["name"], core.traits.architecture)
            write_outputs(report, request["outputs"])
            report.to_json(folder / FIGURES_FILE)
        except popart_exception as error:
            (folder / _ERROR_FILE).write_text(str(error), encoding="utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    # An exception would run the program's `finally` blocks and exit handlers, which may save the absent weights.
    os._exit(_STOPPED)

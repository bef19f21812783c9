"""The program that `run_on_ranks` starts on each rank. Its argument is the folder that holds the call."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from poprep_collectives.job import abort
from poprep_collectives.launcher import current_launch


def main(folder: Path) -> None:
    """Make the call, and leave its result or its exception in `folder`."""
    rank = current_launch().rank
    try:
        sys.path[:], call, kill_rank, kill_at_run = pickle.loads((folder / "call").read_bytes())
        if rank == kill_rank:
            _die_at_run(kill_at_run)
        function, arguments = pickle.loads(call)
        _publish(folder / f"{rank}.result", function(*arguments))
    except SystemExit:
        raise
    except BaseException as error:
        failed_at, report, pickled = time.time(), traceback.format_exc(), None
        with suppress(Exception):  # The report stands in for an exception that cannot be pickled.
            pickled = cloudpickle.dumps(error)
        _publish(folder / f"{rank}.failure", (failed_at, rank, report, pickled))
        abort(report)


def _publish(path: Path, value: Any) -> None:
    """Write all or nothing, since another rank may end the job at any moment."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(cloudpickle.dumps(value))
    draft.replace(path)


def _die_at_run(fatal_run: int) -> None:
    from poprep.session import SessionCore

    runs = itertools.count(1)

    def mortal(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if next(runs) == fatal_run:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args, **kwargs)

        return run

    for name in ("run", "run_with_callbacks"):
        setattr(SessionCore, name, mortal(getattr(SessionCore, name)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

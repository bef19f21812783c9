"""The `poprun` command."""

from __future__ import annotations

import argparse
import os
import sysconfig
from collections.abc import Sequence

from collectives import CollectiveError, Layout


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="poprun", description="Run a program as several PopDist instances.")
    parser.add_argument("--num-replicas", type=int, default=1)
    parser.add_argument("--num-instances", type=int, default=1)
    parser.add_argument("--ipus-per-replica", type=int, default=1)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    try:
        Layout(options.num_replicas, options.num_instances)
    except CollectiveError as error:
        parser.error(str(error))
    os.environ["POPDIST_NUM_TOTAL_REPLICAS"] = str(options.num_replicas)
    os.environ["POPDIST_NUM_IPUS_PER_REPLICA"] = str(options.ipus_per_replica)
    launcher = os.path.join(sysconfig.get_path("scripts"), "mpiexec")
    os.execv(launcher, [launcher, "-n", str(options.num_instances), *options.command])

"""PopDist's options for PopTorch."""

from __future__ import annotations

from typing import Any, NoReturn

import poptorch
from poprep.job.instances import current_instance, runs_as_instances
from poptorch.options import _DistributedOptions


class Options(poptorch.Options):
    """`poptorch.Options` with this instance's share of a `poprun` job: its replicas, and its place among the instances.

    Setting those, or the device, is a RuntimeError. So is an `ipus_per_replica` other than poprun's.
    """

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        instance = current_instance()
        if runs_as_instances() and ipus_per_replica not in (None, instance.ipus_per_replica):
            raise RuntimeError(
                f"The number of IPUs per replica is {ipus_per_replica} in the program, but {instance.ipus_per_replica} "
                f"in the job. Start it with `poprun --ipus-per-replica {ipus_per_replica}`."
            )
        self._ipus_per_replica = ipus_per_replica or instance.ipus_per_replica
        self._distributed = _FixedDistribution()._place(instance.index, instance.count)
        self.createOrSet(replication_factor=instance.local_replicas)

    def replicationFactor(self, replication_factor: int) -> NoReturn:
        """Raise RuntimeError: poprun's `--num-replicas` decides."""
        _refuse("replicationFactor")

    def useIpuId(self, ipu_id: int) -> NoReturn:
        """Raise RuntimeError: poprun chooses the device."""
        _refuse("useIpuId")


class _FixedDistribution(_DistributedOptions):
    def configureProcessId(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.configureProcessId")

    def setEnvVarNames(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.setEnvVarNames")

    def disable(self) -> NoReturn:
        _refuse("Distributed.disable")


def _refuse(method: str) -> NoReturn:
    raise RuntimeError(f"Cannot call `{method}` with popdist.poptorch.Options: poprun's arguments decide that.")

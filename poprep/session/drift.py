"""Finding variables whose replicas have drifted apart, as they do when an all-reduce is forgotten."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from ipusim.engine import Rows
from ipusim.errors import popart_runtime_error
from ipusim.state import Variable
from ipusim.wording import first_few
from poprep.job.agreement import agree, checksum, exchange
from poprep.job.distribution import translated_errors
from poprep.session.device_variables import DeviceVariables

_PRIVATE_ROLES = ("accumulator", "seed", "rng_state")  # Each replica is meant to have its own.
_CALL = "a check that replicas are in sync"
_LISTED_REPLICAS = 16


def out_of_sync(device: DeviceVariables, ignore: Collection[str] = ()) -> str:
    """Give a line for each variable that differs between replicas that were loaded alike. All ranks call this."""
    variables = [
        variable
        for name, variable in device.variables.items()
        if variable.role not in _PRIVATE_ROLES and not any(name == x or fnmatchcase(name, x) for x in ignore)
    ]
    agree(device.distribution, _CALL, {"the list of variables": repr([variable.name for variable in variables])})
    return "".join(f"\n  {line}" for line in _differences(device, variables))


def check_instances_start_alike(device: DeviceVariables, entry: str, written: Collection[str]) -> None:
    """Refuse to run if instances have given different values to a weight that the Program keeps equal on replicas."""
    names = set(written) - device.uniformity.may_drift(entry)
    roles = ("weight", "optimizer_state")
    variables = [variable for name, variable in device.variables.items() if name in names and variable.role in roles]
    if line := next(_differences(device, variables), None):
        raise popart_runtime_error(
            f"The instances hold different values of a replicated weight, {line}. Seed every generator with one number "
            "in all instances before building the model, or broadcast one instance's weights before the first run."
        )


def _differences(device: DeviceVariables, variables: Sequence[Variable]) -> Iterator[str]:
    own = [_digests(device.engine.read(variable.name)) for variable in variables]
    for variable, *parts in zip(variables, *exchange(device.distribution, own, _CALL).values()):
        digests = np.concatenate([np.array(distinct, np.uint64)[row_of] for distinct, row_of in parts])
        yield from _drift(device, variable, digests)


def _digests(value: Rows) -> tuple[list[int], list[int]]:
    """Return a digest of each distinct row, and each replica's row."""
    return [checksum(row) for row in value.data], value.sharing.row_of.tolist()


def _drift(device: DeviceVariables, variable: Variable, digests: np.ndarray) -> Iterator[str]:
    _, firsts, holding = np.unique(variable.holdings, return_index=True, return_inverse=True)
    leader = firsts[holding]
    drifted = np.flatnonzero(digests != digests[leader])
    if not len(drifted):
        return
    # Only one replica for each distinct value is fetched.
    _, holders, value_of = np.unique(digests, return_index=True, return_inverse=True)
    holder = holders[value_of]
    fetched = np.union1d(holder[drifted], holder[leader[drifted]])
    with translated_errors():
        rows = dict(zip(fetched.tolist(), device.read_some(variable.name, fetched)))
    gaps = np.array([_largest_gap(rows[holder[replica]], rows[holder[leader[replica]]]) for replica in drifted])
    worst = drifted[gaps.argmax()]
    yield (
        f"'{variable.name}': replicas {first_few(drifted.tolist(), _LISTED_REPLICAS, str)} differ from the first of "
        f"their group; the largest difference is {gaps.max():g}, between replicas {leader[worst]} and {worst}"
    )


def _largest_gap(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64), b.astype(np.float64)
    unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(np.abs(a[unequal] - b[unequal]).max(initial=0))

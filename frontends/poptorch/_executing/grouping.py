"""Giving groups of replicas their own values of a weight: `per_replica_params`, and `W.replicaGrouping(...)`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from poprep.compiler.groups import GroupRule
from poptorch._options.store import count, member, require
from poptorch.enums import CommGroupType, VariableRetrievalMode
from poptorch.poptorch_core import Error

_executors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The most recently reached comes last."""

Settings = tuple[CommGroupType, int, VariableRetrievalMode]


class PerReplicaParams(MutableMapping[str, Settings]):
    """An executor's grouped weights by name, each with the arguments of `replicaGrouping`."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def __getitem__(self, name: str) -> Settings:
        sharing = self._executor._sharings[self._first_name(name) or name]
        mode = VariableRetrievalMode["AllReplicas" if sharing.all_replicas else "OnePerGroup"]
        return CommGroupType[sharing.kind.replace("Ungrouped", "NoGrouping")], sharing.size, mode

    def __setitem__(self, name: str, settings: Settings) -> None:
        require(
            isinstance(settings, tuple | list) and len(settings) == 3,
            f"per_replica_params['{name}'] takes a CommGroupType, a group size and a VariableRetrievalMode, not "
            f"{settings!r}.",
        )
        if (first := self._first_name(name)) is None:
            raise Error(f"per_replica_params names '{name}', but the model has no such parameter or buffer.")
        kind: Any = member(settings[0], CommGroupType).name.replace("NoGrouping", "Ungrouped")
        all_replicas = member(settings[2], VariableRetrievalMode) is VariableRetrievalMode.AllReplicas
        sharing = GroupRule(kind, count(settings[1], "shards", 0), all_replicas=all_replicas)
        self._editable(name)[first] = sharing

    def __delitem__(self, name: str) -> None:
        del self._editable(name)[self._first_name(name) or name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._executor._sharings)

    def __len__(self) -> int:
        return len(self._executor._sharings)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _editable(self, name: str) -> dict[str, GroupRule]:
        if self._executor.isCompiled():
            raise Error(f"The replicaGrouping of '{name}' must be set before the model is compiled.")
        return self._executor._sharings

    def _first_name(self, name: str) -> str | None:
        """Tied tensors are one weight, under the first of their names."""
        model = self._executor._model
        named = itertools.chain(model.named_parameters("", True, False), model.named_buffers("", True, False))
        tensors = dict(named)
        return next((first for first, x in tensors.items() if x is tensors.get(name)), None)


def note_reached(executor: Any) -> None:
    """The user has just made this executor, or asked it for part of its model."""
    _executors.pop(id(executor), None)
    _executors[id(executor)] = executor


def replicaGrouping(
    self: torch.nn.Parameter,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """Give each group of `shards` replicas its own value of this weight: one entry of its first axis.

    Call it before compiling, through the executor. Gradients are then reduced within each group.
    """
    for executor in reversed(list(_executors.values())):
        for name, parameter in executor._model.named_parameters():
            if parameter is self:
                executor.per_replica_params[name] = comm_group_type, shards, variable_retrieval_mode
                return
    raise Error("Wrap the model first, and reach the parameter through the executor: executor.W.replicaGrouping(...).")


torch.nn.Parameter.replicaGrouping = replicaGrouping

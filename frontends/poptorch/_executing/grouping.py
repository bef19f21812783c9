"""`executor.W.replicaGrouping(...)`, a method of parameters that speaks to the executor they were reached through."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from poprep.compiler.groups import GroupRule
from poptorch._options.store import count, member
from poptorch.enums import CommGroupType, VariableRetrievalMode
from poptorch.poptorch_core import Error

_executors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The most recently reached comes last."""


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
    kind: Any = member(comm_group_type, CommGroupType).name.replace("NoGrouping", "Ungrouped")
    all_replicas = member(variable_retrieval_mode, VariableRetrievalMode) is VariableRetrievalMode.AllReplicas
    for executor in reversed(list(_executors.values())):
        for name, parameter in executor._model.named_parameters():
            if parameter is self:
                if executor.isCompiled():
                    raise Error(f"replicaGrouping must be called on '{name}' before the model is compiled.")
                executor._sharings[name] = GroupRule(kind, count(shards, "shards", 0), all_replicas=all_replicas)
                return
    raise Error("Wrap the model first, and reach the parameter through the executor: executor.W.replicaGrouping(...).")


torch.nn.Parameter.replicaGrouping = replicaGrouping

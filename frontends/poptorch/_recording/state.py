"""What outlives a call of `forward`: the weights that it writes to, and the results that it keeps in Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch

from ipusim.graph import Tensor
from ipusim.ops.shape import Assign, Detach, Identity
from ipusim.site import Site
from ipusim.state import Variable
from poprep.compiler.training.editing import redirect
from poptorch._guards.reads import MISSING, Place, Reads, Write
from poptorch._recording.drift import may_differ
from poptorch._recording.memory import Memory
from poptorch._recording.recorder import Recorder
from poptorch._tensors import contents_checksum
from poptorch._trees import tensors_of
from poptorch._weights import Weight, Weights, host_view
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors


class FoundState(Exception):
    """`forward` changes plain tensors that were taken for constants. Record it again, with those as weights."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places


class ModelState:
    """The weights' variables in one recording."""

    def __init__(self, recorder: Recorder, weights: Weights, variables: Mapping[str, Variable]) -> None:
        self._recorder, self._weights, self._variables = recorder, weights, variables
        self._bound: dict[str, tuple[Tensor, Memory]] = {}
        self._data = {name: weight.tensor.data for name, weight in weights.items()}
        self.reads = Reads({id(weight.tensor): name for name, weight in weights.items()})
        self.rebound: list[str] = []
        """The weights in whose place `forward` puts a new tensor."""

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Give each weight one replica's shape and blank memory. The objects stay, so every reference to one counts."""
        try:
            with _as_errors():
                for name, weight in self._weights.items():
                    self._add(name, weight)
            yield
        finally:
            for name, weight in self._weights.items():
                weight.tensor.data = self._data[name]
            self._data.clear()

    def other_writes(self) -> list[Write]:
        """Return the changes to Python state that replace no weight. Raise FoundState if more must be weights."""
        self._check_constants()
        return [write for write in self.reads.writes if not self._rebinds_weights(write)]

    def store_writes(self, options: Options) -> None:
        """Make the writes to weights last."""
        for name in self.written:
            self._check_replicas_agree(name, options)
        for name in self.written:
            self._store(name)

    def fixed_buffers(self) -> dict[str, int | None]:
        """Return the checksums of the weights that `forward` has read in Python."""
        return {name: contents_checksum(self._weights[name].tensor) for name in self._recorder.fixed_buffers}

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return any(tensor is weight.tensor for weight in self._weights.values())

    @property
    def written(self) -> list[str]:
        """The weights that `forward` changes."""
        return [name for name, (_, memory) in self._bound.items() if memory.writes]

    def _add(self, name: str, weight: Weight) -> None:
        """A frozen weight is a variable too, so that the host can replace it. No gradient reaches it, so it stays."""
        recorder, declared = self._recorder, self._variables[name]
        variable = recorder.ir.main.add_variable(declared, host_view(weight.tensor, declared))
        weight.tensor.data = torch.empty(declared.type.shape, dtype=weight.tensor.dtype)
        if not weight.tensor.requires_grad and weight.kind != "Parameter" and declared.grouping.count == 1:
            recorder.buffers.add(variable)
        with recorder.graph.building(Site()):
            value = variable if weight.is_trained or not recorder.training else Detach()(variable)
        self._bound[name] = variable, recorder.bind(weight.tensor, value).memory
        self._bound[name][1].grouping = declared.grouping

    def _check_constants(self) -> None:
        replaced = {write.target.key: write.value for write in self.reads.writes if isinstance(write.target, Place)}
        places = [
            guard.place
            for key, guard in self.reads.guards.items()
            if any(self._recorder.alias(x).memory.writes for x in guard.tensors if x.layout == torch.strided)
            or (guard.tensors and self._is_next_value(guard.value, replaced.get(key)))
        ]
        if places:
            raise FoundState(places)

    def _is_next_value(self, old: Any, new: Any) -> bool:
        are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
        return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype) and not new.is_meta

    def _rebinds_weights(self, write: Write) -> bool:
        """Turn `self.total = self.total + x` into a write to the weight. Tell whether that was all of this write."""
        target = write.target
        is_place = isinstance(target, Place)
        if not (is_place or isinstance(target, dict)):
            return False
        owner, old, new = (
            (target.owner, {target.name: target.get()}, {target.name: write.value})
            if is_place
            else (target, target, write.value)
        )
        changed = {key for key in {**old, **new} if old.get(key, MISSING) is not new.get(key, MISSING)}
        for name, weight in self._weights.items():
            key = weight.place.name if weight.place and weight.place.owner is owner else None
            if key in changed and self._rebind(name, weight, new.get(key, MISSING)):
                changed.remove(key)
                new[key] = old[key]
        for value in (new.get(key) for key in changed):
            tensors = value.parameters() if isinstance(value, torch.nn.Module) else tensors_of(value)
            if any(isinstance(x, torch.nn.Parameter) and not self.is_weight(x) for x in tensors):
                raise Error(f"`forward` puts new parameters in {write.label}. Make them before the first call.")
        return not changed

    def _rebind(self, name: str, weight: Weight, new: Any) -> bool:
        if new is MISSING and weight.kind != "Tensor":
            raise Error(f"{weight.kind} {name} is removed from the model when calling the forward method.")
        if weight.kind == "Parameter":
            raise Error(
                f"Parameter {name} is set to another tensor when calling the forward method. To change it, write to it "
                "in place, for example with copy_."
            )
        if not self._is_next_value(weight.tensor, new):
            return False
        recorder, memory = self._recorder, self._bound[name][1]
        memory.replace(recorder.value(new))
        recorder.write_sites[memory] = recorder.placer.last_site
        self.rebound.append(name)
        return True

    def _check_replicas_agree(self, name: str, options: Options) -> None:
        """Refuse a write that would make a weight's copies drift apart, unless that is meant."""
        recorder, weight, memory = self._recorder, self._weights[name], self._bound[name][1]
        if weight.kind == "Parameter" or weight.is_trained:
            untrained = [self._bound[x][0] for x in self.written if x != name and not self._weights[x].is_trained]
            if not may_differ(cast(Tensor, memory.value), self._variables[name].grouping, untrained, options):
                return
        if weight.is_trained:
            raise Error(
                f"`forward` writes to the trained weight '{name}' a value that can differ between replicas, so their "
                "copies would drift apart. Make the value equal with poptorch.collectives.all_reduce or all_gather, or "
                "edit the weight between calls.",
                location=recorder.write_sites[memory].source,
            )
        replicas = options._input_groups * options.Distributed.numProcesses
        may_drift = memory in recorder.own_statistics or weight.is_statistic or not weight.tensor.is_floating_point()
        if options.broadcast_buffers and replicas > 1 and not may_drift:
            raise Error(
                "PopTorch does not support broadcasting buffers. If your model is able to tolerate buffers becoming "
                "out of sync between replicas, you can disable buffer broadcasting using "
                f"poptorch.Options.broadcastBuffers(False). The model writes to '{name}'.",
                location=recorder.write_sites[memory].source,
            )

    def _store(self, name: str) -> None:
        """Keep what `forward` wrote to a weight. Its readers, and the backward pass, get the value from before."""
        recorder, (variable, memory) = self._recorder, self._bound[name]
        if name in recorder.fixed_buffers:
            raise Error(
                f"The model reads '{name}' in Python and also changes it, so no two steps would run the same program. "
                "Keep the value in tensors. For a batch norm, set a momentum.",
                location=recorder.write_sites[memory].source,
            )
        graph, readers = recorder.graph, list(dict.fromkeys(variable.consumers))
        copy = graph.add(Identity(), [variable], Site())
        redirect(readers, variable, copy.outputs[0])
        new = copy.outputs[0] if memory.value is variable else cast(Tensor, memory.value)
        with recorder.building("Assign", recorder.write_sites[memory]):
            graph.add(Assign(), [variable, cast(Tensor, recorder.detached(new))], writes=0).after.append(copy)

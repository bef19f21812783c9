"""The state of a run that lies outside its session, as a file holds it: a loader's, a scheduler's, an optimizer's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from poprep.checkpoints.metadata import inline_arrays, read_inline
from poprep.checkpoints.states import decoded_state, encoded_state

GROUP = "extras"
_OPTIMIZER_GROUP = f"{GROUP}/optimizer"


@dataclass
class Extras:
    """The states stay encoded until one is asked for, so listing and copying them needs no PyTorch."""

    states: dict[str, list[Any]] = field(default_factory=dict)
    """For each name, one state or, if they differed, one for each instance."""
    optimizer: Any = None
    """The `state_dict` of the model's optimizer, without the entries that are among the file's tensors."""
    optimizer_name: str | None = None
    """What that optimizer was called, if it was given as an extra."""
    arrays: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    """Reads each dataset that the states refer to."""

    @property
    def names(self) -> list[str]:
        """Those under which extras were given."""
        return [*self.states, *([] if self.optimizer_name is None else [self.optimizer_name])]

    def add(self, name: str, states: list[Any]) -> None:
        """Keep an extra's only state, or each instance's. Their arrays are not copied."""
        group = f"{GROUP}/{len(self.states)}"
        self.states[name] = [self._encode(x, f"{group}/{n}", f"the extra {name!r}") for n, x in enumerate(states)]

    def add_optimizer(self, name: str | None, state: Any) -> None:
        """Keep the state of the model's optimizer."""
        self.optimizer, self.optimizer_name = self._encode(state, _OPTIMIZER_GROUP, "the optimizer"), name

    def decode(self, encoded: Any) -> Any:
        """Return the value of one of `states`, or of `optimizer`."""
        return decoded_state(encoded, lambda dataset: self.arrays[dataset]())

    def only_optimizer(self) -> Extras:
        """Return these extras without the others."""
        arrays = {path: read for path, read in self.arrays.items() if path.startswith(_OPTIMIZER_GROUP)}
        return Extras({}, self.optimizer, self.optimizer_name, arrays)

    def listing(self) -> dict[str, Any]:
        """Return a manifest's key `extras`, or nothing if there are none. `Extras(**value, arrays=...)` undoes it."""
        value = {"states": self.states, "optimizer": self.optimizer, "optimizer_name": self.optimizer_name}
        return {GROUP: value} if self.states or self.optimizer else {}

    def inline(self) -> dict[str, Any]:
        """Return everything as JSON alone."""
        return self.listing() | {"arrays": inline_arrays({path: read() for path, read in self.arrays.items()})}

    @staticmethod
    def from_inline(encoded: Mapping[str, Any]) -> Extras:
        """Undo `inline`."""
        arrays = {path: read_inline(array).copy for path, array in encoded["arrays"].items()}
        return Extras(**encoded.get(GROUP, {}), arrays=dict(arrays))

    def _encode(self, state: Any, group: str, label: str) -> Any:
        encoded, arrays = encoded_state(state, group, label)
        self.arrays |= {path: array.copy for path, array in arrays.items()}
        return encoded

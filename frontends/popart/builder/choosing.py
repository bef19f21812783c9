"""The Builder's methods for choosing which initializers learn."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx

from ipusim.types import check
from popart.builder.draft import Draft
from popart.builder.methods import strings
from poprep.onnx.marks import FROZEN_KEY, SHARING_KEY, TRAINED_KEY
from poprep.onnx.trainable import untrained, untrained_by_default


class ChoosingWeights:
    """The part of `Builder` that says which initializers learn. The choice is saved in the model."""

    _model: Draft
    _graph: onnx.GraphProto
    _initializers: set[str]

    def getTrainableTensorIds(self) -> list[str]:
        """Return the ids of the initializers that may learn: not the frozen, nor an export's buffers and constants."""
        left_out = untrained(self._model.finished())
        return [tensor.name for tensor in self._graph.initializer if tensor.name not in left_out]

    def isInitializer(self, id: str) -> bool:
        """Tell whether the tensor has its initial value in the model, as a weight does."""
        return id in self._initializers

    def freezeInitializers(self, ids: Iterable[str]) -> None:
        """Keep these initializers constant in every session. This method is poprep's own.

        An id may be a pattern with the shell's wildcards, such as `"encoder.*"`. Raise popart_exception if one matches
        nothing.
        """
        names, metadata = self._matching(strings(ids)), self._model.metadata
        for name in names:
            check(SHARING_KEY + name not in metadata, f"'{name}' has VariableSettings: it cannot be frozen.")
        metadata.update({FROZEN_KEY + name: "1" for name in names})

    def trainOnlyInitializers(self, ids: Iterable[str]) -> None:
        """Train these initializers, and none of the others that the model has now. This method is poprep's own.

        An id may be a pattern, as in `freezeInitializers`. A pattern passes over frozen initializers and an export's
        buffers and constants, but an exact id makes one of those learn. The others stay variables, so checkpoints hold
        them and running statistics still move. A later call replaces this choice.
        """
        given, metadata = strings(ids), self._model.metadata
        no_weights = untrained_by_default(self._model.proto)
        chosen = {name for name in self._matching(given) if name in given or name not in no_weights}
        for name in given:
            metadata.pop(FROZEN_KEY + name, None)
        metadata.update({TRAINED_KEY + x.name: str(int(x.name in chosen)) for x in self._graph.initializer})

    def _matching(self, patterns: list[str]) -> list[str]:
        names, found = [tensor.name for tensor in self._graph.initializer], []
        for pattern in patterns:
            matches = [pattern] if self.isInitializer(pattern) else [x for x in names if fnmatchcase(x, pattern)]
            check(
                matches,
                f"'{pattern}' is not an initializer, and matches none: getTrainableTensorIds() lists them.",
            )
            found += matches
        return found

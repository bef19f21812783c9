"""A forward model, ready for transforms."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ipusim.graph import Graph, Ir, Tensor
from poprep.compiler.training.seeds import Seeds


@dataclass
class Model:
    """An imported model: the Graph of one micro-batch's forward pass, and its tensors by name."""

    ir: Ir
    graph: Graph
    """One micro-batch, from its host loads on. It reads the variables of the main graph directly."""
    tensors: dict[str, Tensor]
    """By the names that users know them by."""
    seeds: Seeds
    saved_state: dict[str, np.ndarray] = field(default_factory=dict)
    """Optimizer state that an earlier session left among the initializers."""
    folded: frozenset[str] = frozenset()
    """The initializers whose values, such as a shape, have gone into the ops."""
    sequences: frozenset[str] = frozenset()
    """The names of ONNX sequences. Their entries in `tensors` are placeholders."""

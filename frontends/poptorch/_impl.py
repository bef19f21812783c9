"""Two private functions of PopTorch's that optimum-graphcore imports."""

from __future__ import annotations

import torch

from poptorch._executing import watching


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Make the model hold plain tensors, as it would before being saved."""
    watching.use((*model.parameters(), *model.buffers()))


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Nothing needs undoing: an executor watches the model's tensors again from its next step."""

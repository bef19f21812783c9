"""A private function of PopTorch's that poptorch_geometric imports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch


def combine_batch_tensors_gen(batches: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Given each micro-batch's tensors, yield each position's tensors joined along axis 0. Scalars give a vector."""
    for column in zip(*batches, strict=True):
        yield torch.cat([torch.atleast_1d(x) for x in column])

"""`nn.SyncBatchNorm`, whose statistics are those of all replicas' samples together."""

from __future__ import annotations

import torch

from ipusim.ops.collective import AllReduce
from poprep_collectives import Grouping, Operator
from poptorch._recording.recorder import Recorder


def synced_batch_norm(recorder: Recorder, norm: torch.nn.SyncBatchNorm, x: torch.Tensor) -> torch.Tensor:
    """Record the module's `forward` in training mode."""
    if norm.process_group is not None:
        raise recorder.error("SyncBatchNorm takes its statistics from all replicas. Give it no process_group.")
    norm._check_input_dim(x)
    axes, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    average = AllReduce(Grouping.strided(recorder.ir.replicas), Operator.MEAN)
    mean = recorder.emit("SyncBatchNorm", average, x.float().mean(axes))
    centred = x.float() - mean.view(shape)
    variance = recorder.emit("SyncBatchNorm", average, (centred * centred).mean(axes))
    if norm.track_running_stats:
        _move_statistics(recorder, norm, mean, variance, x.numel() // x.shape[1] * recorder.ir.replicas)
    y = centred * (variance + norm.eps).rsqrt().view(shape)
    y = y if norm.weight is None else y * norm.weight.view(shape)
    return (y if norm.bias is None else y + norm.bias.view(shape)).to(x.dtype)


@torch.no_grad()
def _move_statistics(
    recorder: Recorder, norm: torch.nn.SyncBatchNorm, mean: torch.Tensor, variance: torch.Tensor, count: int
) -> None:
    assert norm.num_batches_tracked is not None
    batches = norm.num_batches_tracked.add_(1)
    share = 1 / batches if norm.momentum is None else norm.momentum
    for running, new in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        assert running is not None
        running.copy_(running.float() * (1 - share) + new * share)
        recorder.own_statistics.add(recorder.alias(running).memory)

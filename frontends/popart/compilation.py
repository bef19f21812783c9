"""From a session's arguments to its Program."""

from __future__ import annotations

import numpy as np
import onnx

from ipusim.lowering import lower
from ipusim.program import Program
from popart.dataflow import DataFlow
from popart.enums import ReductionType, ReplicatedTensorSharding
from popart.importing import import_for_session
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from poprep.training.step import StepSettings, build_step
from poprep.training.update import UpdateSettings


def compile_model(
    proto: onnx.ModelProto, flow: DataFlow, options: SessionOptions, loss: str | None, optimizer: Optimizer | None
) -> tuple[Program, dict[str, np.ndarray]]:
    """Return the Program, and each variable's initial value."""
    training = optimizer is not None
    model = import_for_session(proto, options, training)
    anchors = {name: anchor._kind for name, anchor in flow._anchors.items()}
    rule = optimizer._core if optimizer else None
    build_step(model, StepSettings(flow._batches, anchors, loss, rule, _update_settings(options)))
    return lower(model.ir), {tensor.id: tensor.data for tensor in model.ir.variables() if tensor.data is not None}


def _update_settings(options: SessionOptions) -> UpdateSettings:
    state = options.optimizerStateTensorLocationSettings
    sharded = state.location.replicatedTensorSharding is ReplicatedTensorSharding.On
    return UpdateSettings(
        options.accumulationFactor if options.enableGradientAccumulation else 1,
        options.accumulationAndReplicationReductionType is ReductionType.Mean,
        state.minElementsForReplicatedTensorSharding if sharded else None,
    )

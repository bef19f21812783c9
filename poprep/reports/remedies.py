"""How each front end spells the changes that advice and out-of-memory messages suggest."""

from __future__ import annotations

from poprep.session.protocol import FrontEnd

_SETTINGS = "poptorch.TensorLocationSettings()"
_SPELLINGS: dict[FrontEnd, dict[str, str]] = {
    "popart": {
        "shard": "optimizerStateTensorLocationSettings.location.replicatedTensorSharding",
        "off_chip": "optimizerStateTensorLocationSettings.location.storage = popart.TensorStorage.OffChip",
        "on_chip": "optimizerStateTensorLocationSettings.location.storage = popart.TensorStorage.OnChip",
        "recompute": "autoRecomputation",
        "float16": "FLOAT16 inputs and initializers",
        "accumulate": "accumulationFactor",
        "place_weights": "weightTensorLocationSettings",
        "place_state": "optimizerStateTensorLocationSettings",
        "place_accumulators": "accumulatorTensorLocationSettings",
        "free_constants": "constantWeights = False, then weightTensorLocationSettings",
        "spread": "virtualGraphMode",
    },
    "popxl": {
        "shard": "popxl.remote_replica_sharded_variable",
        "off_chip": "popxl.remote_variable",
        "on_chip": "popxl.variable",
        "recompute": "popxl_addons.recompute_graph",
        "float16": "popxl.float16",
        "accumulate": "popxl.ops.repeat",
        "place_weights": "popxl.replica_sharded_variable or popxl.remote_variable",
        "place_state": "popxl.remote_replica_sharded_variable or popxl.remote_variable",
        "place_accumulators": "popxl.replica_sharded_buffer or popxl.remote_buffer",
        "free_constants": "popxl.remote_variable in place of popxl.constant",
        "spread": "popxl.ipu",
    },
    "poptorch": {
        "shard": f"options.TensorLocations.setOptimizerLocation({_SETTINGS}.useReplicatedTensorSharding(True))",
        "off_chip": f"options.TensorLocations.setOptimizerLocation({_SETTINGS}.useOnChipStorage(False))",
        "on_chip": f"options.TensorLocations.setOptimizerLocation({_SETTINGS}.useOnChipStorage(True))",
        "recompute": "torch.utils.checkpoint, or poptorch.recomputationCheckpoint in a pipeline",
        "float16": "model.half()",
        "accumulate": "options.Training.gradientAccumulation",
        "place_weights": "options.TensorLocations.setWeightLocation",
        "place_state": "options.TensorLocations.setOptimizerLocation",
        "place_accumulators": "options.TensorLocations.setAccumulatorLocation",
        "free_constants": "register_buffer or nn.Parameter, then options.TensorLocations.setWeightLocation",
        "spread": "poptorch.BeginBlock",
    },
}


def spelling(change: str, front_end: FrontEnd) -> str:
    """Return the option or call that makes the change, or "" if there is no single one."""
    return _SPELLINGS[front_end].get(change, "")

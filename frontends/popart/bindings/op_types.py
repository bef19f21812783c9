"""The type that upstream would give the op of a node, such as `Subtract`. Programs search graphs by these."""

from __future__ import annotations

from ipusim.graph import Node

_BY_OP = {
    "AllGather": "ReplicatedAllGather",
    "AllReduce": "ReplicatedAllReduce",
    "DeriveSeed": "ModifyRandomSeed",
    "Full": "Init",
    "IpuAllReduce": "AllReduce",
    "Maximum": "Max",
    "Neg": "Negate",
    "OneHot": "Onehot",
    "ReduceScatter": "ReplicatedReduceScatter",
    "Sub": "Subtract",
}
"""The simulator's ops that upstream calls something else."""

_FUNCTIONS = {
    "Accumulate": "accumulate_ accumulate_mean_ accumulate_square_ accumulate_moving_average_ "
    "accumulate_moving_average_square_",
    "AccumulatorScale": "accumulator_scale_ accumulator_zero_",
    "AdamUpdater": "adam_updater adamax_updater lamb_updater",
    "AdamVarUpdate": "adam_var_update",
    "AddLhsInplace": "add_",
    "BatchNorm": "batch_norm_inference",
    "CastThenPow2Scale": "pow2scale_cast_from_fp8",
    "Clip": "clip",
    "CopyVarUpdate": "copy_var_update_",
    "Dropout": "dropout",
    "GeluErfInplace": "geluerf_",
    "GroupNorm": "group_norm layer_norm",
    "IncrementMod": "increment_mod",
    "IoTileCopy": "io_tile_copy",
    "LambSquare": "lamb_square",
    "Nll": "nll_loss",
    "NlllWithSoftmaxGradDirect": "nll_loss_with_softmax_grad",
    "Pow": "pow",
    "Pow2ScaleThenCast": "pow2scale_cast_to_fp8",
    "ReduceMedian": "median",
    "Resize": "interpolate",
    "ScaledAdd": "scaled_add",
    "ScaledAddLhsInplace": "scaled_add_",
    "ScatterReduce": "scatter_reduce grouped_scatter_reduce",
    "ShapedDropout": "shaped_dropout",
    "SparseAccumulate": "sparse_accumulate_",
    "Subsample": "subsample",
}
"""Upstream's ops that are several ops here, or an op of another kind, each with the functions that make it."""
_BY_FUNCTION = {function: kind for kind, functions in _FUNCTIONS.items() for function in functions.split()}


def op_type(node: Node) -> str:
    """Of the nodes that one PopXL function adds, the last gets the type of the op that upstream would add."""
    name = node.op.name.rpartition(".")[2]
    own, function = _BY_OP.get(name, name), node.notes.get("function", "")
    if function in _BY_FUNCTION:
        return _BY_FUNCTION[function]
    if node.is_view:
        return f"{own}Inplace"
    return f"{function.title().replace('_', '')}Inplace" if node.writes is not None and function.endswith("_") else own

"""Stand-ins for the 13 modules that popxl-addons would compile from C++.

They go straight into `sys.modules`, because cppimport puts its finder ahead of any other. Each stays empty until one of
its names is asked for, so other programs do not load the ops.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

MODULES = {
    "cross_entropy_sharded_loss.crossentropysharded_binding": ["CrossEntropyShardedOp"],
    "cross_entropy_sharded_wr_loss.crossentropysharded_wr_binding": ["CrossEntropyShardedOp"],
    "fp8_mse_scale.fp8_mse_scale_impl": ["Fp8FindBestScaleOp", "Fp8ScalingBiasParams"],
    "grad_reduce_square_add.grad_reduce_square_add_binding": ["GradReduceSquareAddOp"],
    "group_quantize_decompress.group_quantize_decompress_binding": ["GroupQuantizeDecompressOp"],
    "layer_norm_distributed.layer_norm_distributed_binding": ["LayerNormDistributedOp"],
    "linear_layout.linear_layout_impl": ["LinearLayoutOp", "LinearLayoutParams"],
    "replicated_all_reduce_TP.replicated_all_reduce_TP_binding": ["ReplicatedAllReduceTPOp"],
    "replicated_strided_collectives.replicated_all_gather_strided_binding": ["ReplicatedAllGatherStridedOp"],
    "replicated_strided_collectives.replicated_all_reduce_strided_binding": ["ReplicatedAllReduceStridedOp"],
    "replicated_strided_collectives.replicated_reduce_scatter_strided_binding": ["ReplicatedReduceScatterStridedOp"],
    "rotary_pos_embed.rotary_pos_embed_binding": ["RotaryPosEmbedOp"],
    "static_sparse_ops.dense_sparse_matmul_impl": ["DenseSparseMatMulOp", "DenseSparseMatMulParams"],
}


def install_stand_ins() -> None:
    for path in MODULES:
        module = module_from_spec(ModuleSpec(f"popxl_addons.ops.{path}", None))
        vars(module)["__getattr__"] = partial(_binding, path)
        sys.modules[module.__name__] = module


def _binding(path: str, name: str) -> Any:
    if name not in MODULES[path]:
        raise AttributeError(f"poprep's stand-in for popxl_addons.ops.{path} has {MODULES[path]}, but no '{name}'.")
    # Two modules give their classes one name.
    own_name = "CrossEntropyShardedWROp" if path.endswith("_wr_binding") else name
    return getattr(importlib.import_module("popart._internal.addons_bindings"), own_name)

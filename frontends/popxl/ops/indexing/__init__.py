"""Ops that rearrange, cut, gather and scatter tensors."""

from popxl.ops.indexing.gathering import gather, groupedgather, onehot, scatter, scatter_reduce, tied_gather, topk
from popxl.ops.indexing.resizing import interpolate
from popxl.ops.indexing.shape import (
    detach,
    detach_,
    flatten,
    flatten_,
    init,
    rename,
    reshape,
    reshape_,
    squeeze,
    transpose,
    transpose_,
)
from popxl.ops.indexing.slicing import (
    concat,
    concat_,
    dynamic_slice,
    dynamic_update,
    dynamic_update_,
    slice,
    slice_,
    split,
    subsample,
)

__all__ = [
    "concat",
    "concat_",
    "detach",
    "detach_",
    "dynamic_slice",
    "dynamic_update",
    "dynamic_update_",
    "flatten",
    "flatten_",
    "gather",
    "groupedgather",
    "init",
    "interpolate",
    "onehot",
    "rename",
    "reshape",
    "reshape_",
    "scatter",
    "scatter_reduce",
    "slice",
    "slice_",
    "split",
    "squeeze",
    "subsample",
    "tied_gather",
    "topk",
    "transpose",
    "transpose_",
]

"""Collectives: across replicas, and across the IPUs of one replica."""

from popart import CommGroup, CommGroupType
from popxl.ops.collectives.across_ipus import all_reduce, all_reduce_identical_grad_inputs, all_reduce_identical_inputs
from popxl.ops.collectives.replicated import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)

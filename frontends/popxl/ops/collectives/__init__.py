"""Collectives: across replicas, and across the IPUs of one replica."""

from popart import CommGroup as CommGroup
from popart import CommGroupType as CommGroupType
from popxl.ops.collectives.across_ipus import all_reduce as all_reduce
from popxl.ops.collectives.across_ipus import all_reduce_identical_grad_inputs as all_reduce_identical_grad_inputs
from popxl.ops.collectives.across_ipus import all_reduce_identical_inputs as all_reduce_identical_inputs
from popxl.ops.collectives.replicated import replica_sharded_slice as replica_sharded_slice
from popxl.ops.collectives.replicated import replicated_all_gather as replicated_all_gather
from popxl.ops.collectives.replicated import replicated_all_reduce as replicated_all_reduce
from popxl.ops.collectives.replicated import replicated_all_reduce_ as replicated_all_reduce_
from popxl.ops.collectives.replicated import replicated_reduce_scatter as replicated_reduce_scatter
from popxl.ops.collectives.replicated import replicated_slice as replicated_slice

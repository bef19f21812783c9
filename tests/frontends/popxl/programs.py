"""Running the Ir that a test is building."""

import popxl
from popxl import ops


def store(tensor):
    stream = popxl.d2h_stream(tensor.shape, tensor.dtype)
    ops.host_store(stream, tensor)
    return stream


def values(*tensors):
    """Inside a main graph: run it once, and return the tensors' values as lists."""
    streams = [store(tensor) for tensor in tensors]
    with popxl.Session(popxl.gir()) as session:
        outputs = session.run()
    return [outputs[stream].tolist() for stream in streams]


def per_replica(data, dtype=None):
    """A variable with one row of `data` on each replica."""
    return popxl.variable(data, dtype, replica_grouping=popxl.gir().replica_grouping(group_size=1))

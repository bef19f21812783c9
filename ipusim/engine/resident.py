"""Finding remote buffers that only carry a value between the host and the device's state.

PopXL's sharded variables are such: a transfer of weights loads the shard from its buffer, or stores it back. The buffer
and the state are equal whenever the host looks, so the store keeps one value for both, and not a stale one besides.
"""

from __future__ import annotations

from collections import Counter

from ipusim.ops.transfer import RemoteLoad, RemoteStore
from ipusim.passes.rewriting import use_counts
from ipusim.program import Program
from ipusim.site import WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST


def resident_entries(program: Program) -> dict[tuple[int, int], str]:
    """Map the one entry of each such buffer to the name of its state."""
    loading, saving = program.entries.get(WEIGHTS_FROM_HOST), program.entries.get(WEIGHTS_TO_HOST)
    if not (loading and saving):
        return {}
    ops = (instruction.op for entry in program.entries.values() for instruction in entry.region.walk())
    uses = Counter(op.buffer for op in ops if isinstance(op, RemoteLoad | RemoteStore))
    written, read = dict(zip(loading.region.results, loading.writes)), dict(zip(saving.region.parameters, saving.reads))
    loads = {
        (x.op.buffer, written.get(x.outputs[0])) for x in loading.region.instructions if isinstance(x.op, RemoteLoad)
    }
    stores = [(x.op.buffer, read.get(x.inputs[1])) for x in saving.region.instructions if isinstance(x.op, RemoteStore)]
    counts = use_counts(loading.region)
    read_on_loading = (name for name, x in zip(loading.reads, loading.region.parameters) if counts[x])
    involved = {*read_on_loading, *saving.writes, *program.variables}
    return {
        (buffer, 0): name
        for buffer, name in loads.intersection(stores)
        if name and name not in involved and uses[buffer] == 2 and program.buffers[buffer].entries == 1
    }

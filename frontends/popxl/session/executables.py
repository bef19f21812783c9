"""Lowering an Ir, or taking its Program from the executable cache."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace

from ipusim import graph as core
from ipusim.lowering import lower
from ipusim.program import Program
from popart import DeviceInfo
from popart._session.caching import CacheClient
from poprep.compiler.custom import CustomOp
from poprep.files.digests import digest
from poprep.session import Distribution
from poprep.session.identity import Identity
from popxl.ir import Ir


class IrExecutable(CacheClient):
    """An Ir's Program, and its entry in the executable cache."""

    def __init__(self, ir: Ir, device: DeviceInfo, distribution: Distribution) -> None:
        super().__init__(copy.deepcopy(ir._options), device, distribution)
        self._transfers = ir.num_host_transfers

    @property
    def identity(self) -> Identity:
        return self._identity

    def lower(self, graphs: core.Ir) -> Program:
        # The Ir may grow after the session is made, so this cannot wait until somebody asks for it.
        """Return the Program from the cache, or else lower `graphs` and add it to the cache."""
        facts = {"the Ir": digest(*_listing(graphs)), "num_host_transfers": str(self._transfers)}
        ops = (node.op for graph in graphs.graphs.values() for node in graph.nodes)
        self._identity = Identity(self._common_facts(any(isinstance(op, CustomOp) for op in ops)) | facts)
        program = self._cached(graphs)
        if program is None:
            self._note_compiling()
            program = lower(graphs)
        self.fill_cache(lambda: self._describe(program, self._transfers, trains=False))
        return program

    def _cached(self, graphs: core.Ir) -> Program | None:
        """Return the cached Program, if there is one, with this Ir's constants. Their values are not in the key."""
        for path, executable in self._lookup(lambda folded: self._identity):
            assert executable.program
            self._note_loaded(path)
            self.found = path
            own = {x.id: x.data for x in graphs.tensors.values() if x.data is not None}
            constants = {key: own.get(key, data) for key, data in executable.program.constants.items()}
            return replace(executable.program, constants=constants)
        return None


def _listing(ir: core.Ir) -> Iterator[str]:
    """Yield the text that the cache key is made from: all that lowering reads, except values and source lines."""
    yield repr([ir.replicas, ir.numerics, ir.streams, ir.buffers])
    for graph in ir.graphs.values():
        inputs = [(x.id, x in graph.by_ref) for x in graph.inputs]
        yield repr([graph.name, inputs, [x.id for x in graph.outputs]])
        yield repr(
            [(x.id, x.shape, x.dtype.type.__name__, x.type.meta_shape, x.is_constant) for x in graph.tensors.values()]
        )
        yield repr([x.variable for x in graph.tensors.values() if x.variable])
        numbers = {node: number for number, node in enumerate(sorted(graph.nodes, key=lambda node: node.serial))}
        for node in numbers:
            site = [value for key, value in vars(node.site).items() if key != "source"]
            after = sorted(numbers[other] for other in node.after if other in numbers)
            tensors = [x.id for x in node.inputs], [x.id for x in node.outputs]
            yield repr([node.op.name, node.op, tensors, node.writes, node.is_view, sorted(node.modified), after, site])

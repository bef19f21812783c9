"""Anchors: the tensors that come back to the host."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import replace

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.control import If, Loop
from ipusim.ops.elementwise import Equal, where
from ipusim.ops.transfer import HostStore
from ipusim.site import Site
from ipusim.state import Stream
from ipusim.types import INT32
from ipusim.value import Value, full, zeros_like
from poprep.compiler.training.editing import assign
from poprep.compiler.training.run import Run
from poprep.compiler.training.settings import Anchor
from poprep.compiler.training.sharding import whole


def anchor_stream(name: str) -> str:
    """An input can be anchored too, so output streams have names of their own."""
    return f"anchor:{name}"


def close_with_anchors(run: Run, anchors: Mapping[str, Anchor]) -> None:
    """Finish the run. A variable's anchor sees it as each micro-batch leaves it, or with Final as the run does."""
    last: dict[str, tuple[Tensor, Site]] = {}
    known = {x.id: x for x in run.ir.variables()} | run.tensors
    for name, anchor in anchors.items():
        tensor = _find(known, name)
        site = _site(tensor, run.micro_batch)
        if anchor.kind == "final" and tensor.variable:
            last[name] = tensor, site
            continue
        graph = _graph_that_sees(run, tensor, site)
        with graph.building(site):
            value = run.gathered[tensor] if run.accumulation and tensor in run.gathered else whole(tensor)
            if anchor.kind == "all":
                _store_every(anchor.period or 1, name, value, run, graph)
            else:
                with run.in_main(site):
                    kept = zeros_like(value)
                assign(kept, kept + value if anchor.kind == "sum" else value)
                last[name] = kept, site  # type: ignore[assignment]
    run.close()
    for name, (tensor, site) in last.items():
        with run.in_main(site):
            _store(name, whole(tensor), run)


def _find(known: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in known:
        close = difflib.get_close_matches(name, known)
        raise popart_exception(
            f"Anchor tensor `{name}' not in Ir Tensors. A gradient exists only when training, for a tensor "
            "that leads to the loss, and a hyper-parameter only if it is not const."
            + (f" Did you mean {' or '.join(map(repr, close))}?" if close else "")
        )
    return known[name]


def _site(tensor: Tensor, micro_batch: Graph) -> Site:
    """Where the tensor is made, or for a variable where a micro-batch last touches it."""
    node = tensor.producer or next((n for n in reversed(tensor.consumers) if n.graph is micro_batch), None)
    if node is None:
        return Site(ipu=tensor.variable.ipu if tensor.variable else None)
    return replace(node.site, recompute=False, off_chip=False)


def _graph_that_sees(run: Run, tensor: Tensor, site: Site) -> Graph:
    """Return a graph that runs once for each micro-batch. What the update makes is repeated after the update."""
    if tensor.graph is not run.batch or run.accumulation is None:
        return run.micro_batch
    repeated = run.ir.add_graph("anchor")
    run.batch.add(Loop(repeated, run.accumulation), [], site)
    return repeated


def _store_every(period: int, name: str, value: Value, run: Run, graph: Graph) -> None:
    """As in PopART, the period counts micro-batches, not batches."""
    if period == 1:
        _store(name, value, run)
        return
    with run.in_main(graph.site):
        counter = full((), INT32, 0)
    with run.ir.add_graph("anchor").building(graph.site) as store:
        _store(name, value, run)
    count = counter + 1
    due = Equal()(count, count.lift(period))
    If(store, run.ir.add_graph("no anchor")).apply(due)
    assign(counter, where(due, 0, count))


def _store(name: str, value: Value, run: Run) -> None:
    stream = Stream(anchor_stream(name), value.type.with_shape(value.shape), "out")
    run.ir.streams[stream.name] = stream
    HostStore(stream.name, stream.type).apply(value)

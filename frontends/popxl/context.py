"""What the enclosing `with` blocks say about the next op: its graph, IPU, tiles, name and order."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal

from ipusim.site import MAIN, WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST, Site, user_source
from popart import bindings as _ir
from popxl.tensorlocation import ExecutionContext

if TYPE_CHECKING:
    from ipusim import graph as core
    from popxl.graph import Graph
    from popxl.ir import Ir

Hook = Callable[[_ir.Op], Any]

_ENTRIES = {
    ExecutionContext.WeightsFromHostFragment: WEIGHTS_FROM_HOST,
    ExecutionContext.WeightsToHostFragment: WEIGHTS_TO_HOST,
}


class Hooks:
    """Functions to call with each new op."""

    def __init__(self) -> None:
        self._functions: dict[int, Hook] = {}
        self._handles = itertools.count()

    def register(self, fn: Hook) -> int:
        """Add `fn`, and return a handle for `remove`."""
        handle = next(self._handles)
        self._functions[handle] = fn
        return handle

    def remove(self, handle: int) -> None:
        """Forget the function that has this handle, if there is one."""
        self._functions.pop(handle, None)

    def call(self, op: _ir.Op) -> None:
        """Call each function with `op`, in the order they were registered."""
        for fn in list(self._functions.values()):
            fn(op)


class Context:
    """The settings that apply to new ops. `get_current_context()` returns the only instance."""

    def __init__(self) -> None:
        self._graphs: list[Graph] = []
        self._name_scopes: list[str] = []
        self._outer_scopes: list[int] = []
        """For each open graph, the name scopes that lie outside it. A subgraph gets those of each call instead."""
        self._ipu_id: int | None = 0
        self._io_tile_set = False
        self._execution_context = ExecutionContext.Normal
        self._in_sequence: bool | Literal["pass"] | None = None
        self._last_in_sequence: dict[core.Graph, core.Node] = {}
        self._hooks = Hooks()

    @property
    def graph(self) -> Graph:
        """The graph of the innermost `with graph:` block. Raises `RuntimeError` outside every such block."""
        if not self._graphs:
            raise RuntimeError(
                "Trying to access a graph, but no graph has been selected. Do this inside `with ir.main_graph:`."
            )
        return self._graphs[-1]

    @property
    def ir(self) -> Ir:
        """The Ir of the current graph."""
        return self.graph.ir

    @property
    def main_graph(self) -> Graph:
        """The main graph of the current Ir."""
        return self.ir.main_graph

    @property
    def ipu_id(self) -> int | None:
        """The IPU that new ops are placed on, as set by `popxl.ipu`."""
        return self._ipu_id

    @property
    def io_tile_set(self) -> bool:
        """Whether new ops are placed on the IO tiles, as set by `popxl.io_tiles`."""
        return self._io_tile_set

    @property
    def name_scopes(self) -> tuple[str, ...]:
        """The names of the enclosing `popxl.name_scope` blocks, outermost first."""
        return tuple(self._name_scopes)

    @property
    def in_sequence(self) -> bool | Literal["pass"] | None:
        """The mode of the innermost `popxl.in_sequence` block, or None outside them all."""
        return self._in_sequence

    @in_sequence.setter
    def in_sequence(self, mode: bool | Literal["pass"] | None) -> None:
        self._in_sequence = mode
        if mode is None:
            self._last_in_sequence.clear()

    def push_graph(self, g: Graph) -> None:
        """Make `g` the current graph. Raises `RuntimeError` inside a graph of another Ir."""
        if self._graphs and g.ir != self.ir:
            raise RuntimeError(
                "Trying to create a nested context with a graph from a different Ir. Leave the outer `with` first."
            )
        self._graphs.append(g)
        self._outer_scopes.append(0 if g._core is g._core.ir.main else len(self._name_scopes))

    def pop_graph(self) -> Graph:
        """Undo the last `push_graph`, and return its graph."""
        self._outer_scopes.pop()
        return self._graphs.pop()

    def push_name_scope(self, name: str) -> None:
        """Add `name` to the prefix of new tensors and ops."""
        self._name_scopes.append(name)

    def pop_name_scope(self) -> str:
        """Undo the last `push_name_scope`, and return its name."""
        return self._name_scopes.pop()

    def register_op_created_hook(self, fn: Hook) -> int:
        """Call `fn` with each new op of any graph, until the returned handle is removed."""
        return self._hooks.register(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        """Stop calling the function that `register_op_created_hook` gave this handle."""
        self._hooks.remove(handle)

    def _get_op_settings(self, name: str = "") -> Site:
        """The site of an op that is created now."""
        return Site(
            name="/".join(filter(None, [*self._name_scopes, name])),
            source=user_source(),
            ipu=self._ipu_id,
            tile_set="io" if self._io_tile_set else "compute",
            entry=_ENTRIES.get(self._execution_context, MAIN),
            module="/".join(self._name_scopes[sum(self._outer_scopes[-1:]) :]),
        )

    def _op_created(self, op: _ir.Op) -> None:
        self._add_in_sequence_topocons(op)
        self._hooks.call(op)
        self.ir._graph(op._node.graph)._hooks.call(op)

    def _add_in_sequence_topocons(self, op: _ir.Op) -> None:
        node = op._node
        if self._in_sequence is True and node.site.entry == MAIN:
            if (previous := self._last_in_sequence.get(node.graph, node)) is not node:
                node.after.append(previous)
            self._last_in_sequence[node.graph] = node


_CONTEXT = Context()


def get_current_context() -> Context:
    """Return the object that holds the settings of the enclosing `with` blocks."""
    return _CONTEXT


def get_current_graph() -> Graph:
    """Return the graph that new ops join. Raises `RuntimeError` outside `with graph:`."""
    return _CONTEXT.graph


def get_main_graph() -> Graph:
    """Return the main graph of the current graph's Ir, even from inside a subgraph."""
    return _CONTEXT.main_graph


def get_ir() -> Ir:
    """Return the Ir of the current graph."""
    return _CONTEXT.ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


@contextmanager
def _setting(attribute: str, value: Any) -> Iterator[None]:
    previous = getattr(_CONTEXT, attribute)
    setattr(_CONTEXT, attribute, value)
    try:
        yield
    finally:
        setattr(_CONTEXT, attribute, previous)


@contextmanager
def ipu(ipu: int | None) -> Iterator[int | None]:
    """Place the block's ops on this IPU of each replica. With None they have no IPU of their own."""
    if ipu is not None and operator.index(ipu) < 0:
        raise ValueError(f"IPUs are numbered from 0 within a replica, but got {ipu}.")
    with _setting("_ipu_id", None if ipu is None else operator.index(ipu)):
        yield ipu


def io_tiles() -> AbstractContextManager[None]:
    """Place the block's ops on the IO tiles."""
    return _setting("_io_tile_set", True)


def in_sequence(mode: bool | Literal["pass"] = True) -> AbstractContextManager[None]:
    """Keep the block's ops in creation order, even if the graph is rewired later. Also a decorator."""
    if mode is None:
        raise TypeError("`None` cannot be passed to `in_sequence`. Use `in_sequence(False)` to lift the ordering.")
    return _setting("in_sequence", mode)


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefix the names of the block's tensors and ops with `name/`."""
    _CONTEXT.push_name_scope(name)
    try:
        yield
    finally:
        _CONTEXT.pop_name_scope()


def _execution_context(context: ExecutionContext) -> AbstractContextManager[None]:
    """Run the block's ops when weights move to or from the host, rather than in `Session.run`."""
    return _setting("_execution_context", context)


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Accept a frame offset, and ignore it: an op's source line is always the innermost frame outside poprep."""
    yield


def op_debug_context(name: Any) -> Any:
    """Decorate a function that makes ops, with or without a name. This changes nothing in poprep."""
    return name if callable(name) else op_debug_context

"""Ops with subgraphs: calls, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import onnx

from ipusim.graph import Graph, Tensor
from ipusim.ops.control import If, Loop
from ipusim.ops.dynamic import DynamicSlice, DynamicUpdate
from ipusim.ops.elementwise import where
from ipusim.ops.gather import Gather, Scatter
from ipusim.ops.shape import move_axis
from ipusim.ops.slicing import sliced
from ipusim.types import BOOL, INT32, check
from ipusim.value import Value, constant, full
from poprep.onnx.limits import follows_popart
from poprep.onnx.marks import VIRTUAL_GRAPH, is_from_builder
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis
from poprep.onnx.structure import all_nodes

Iteration = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From the iteration's number and the carried values to their next values, followed by those to be stacked."""


@converts("Call", domain=GRAPHCORE)
def call(node: OnnxNode, *arguments: Value) -> list[Tensor]:
    if node.importer.settings.pipelining and (ipu := node.importer.graph.site.ipu) is not None:
        _check_on_one_ipu(node["callee"], ipu)
    return node.importer.inline(node["callee"], arguments)


@converts("If")
def conditional(node: OnnxNode, condition: Value) -> Sequence[Value]:
    importer = node.importer
    check(condition.type.size == 1, f"The condition of If must have one element, but it is {condition.type}.")

    def inline(branch: onnx.GraphProto) -> list[Tensor]:
        # A Builder's branch may declare what it takes from its parent as inputs of the same names.
        return importer.inline(branch, [importer.lookup(declared.name) for declared in branch.input])

    # Exporters use a constant condition to choose between shapes, so the branch not taken may be invalid.
    if (known := _constant_condition(node, condition)) is not None:
        return inline(node["then_branch" if known.item() else "else_branch"])
    branches: list[Graph] = []
    for proto in (node["then_branch"], node["else_branch"]):
        with importer.subgraph(proto.name or "branch") as graph:
            graph.outputs = inline(proto)
        branches.append(graph)
    return importer.add_control(If(*branches), condition.astype(BOOL))


@converts("Loop")
def loop(node: OnnxNode, limit: Value | None = None, go: Value | None = None, *initial: Value) -> Sequence[Value]:
    body, importer, stops = node["body"], node.importer, go is not None
    check(limit is not None or stops, "A Loop with neither a trip count nor a condition would never end.")
    check(len(body.output) > len(initial), f"The body must return a condition and {len(initial)} carried values.")
    count = _trip_count(node, limit)
    check(
        count is not None or len(body.output) == 1 + len(initial),
        "A Loop with scan outputs needs a constant trip count, because that is their length.",
    )

    def within_limit(flag: Value, index: Value) -> Value:
        if limit is None or count is not None:
            return flag
        return where(index < limit.astype(INT32).reshape(()), flag, False)

    def step(index: Value, carried: Sequence[Value]) -> Sequence[Value]:
        flag, *results = importer.inline(body, [index, *carried])
        return [within_limit(_flag(flag) if stops else carried[0], index + 1), *results]

    first = within_limit(full((), BOOL, True) if go is None else _flag(go), full((), INT32, 0))
    bound = np.iinfo(INT32).max if count is None else count
    return _repeat(node, body, bound, [first, *initial], step, conditional=stops or count is None)[1:]


@converts("Scan")
def scan(node: OnnxNode, *inputs: Value) -> Sequence[Value]:
    check(node.opset >= 9, "Scan is supported from opset 9 on. Opset 8's has a batch axis that later ones dropped.")
    body, states = node["body"], len(inputs) - node["num_scan_inputs"]
    check(0 <= states < len(inputs), f"Scan has {len(inputs)} inputs, so it cannot scan {node['num_scan_inputs']}.")
    check(len(body.input) == len(inputs), f"The body has {len(body.input)} inputs, but Scan has {len(inputs)}.")

    def setting(name: str, index: int) -> int:
        return node[name][index] if node.get(name) else 0

    sequences = [
        _flipped(
            move_axis(x, normalise_axis(setting("scan_input_axes", i), x.rank), 0), setting("scan_input_directions", i)
        )
        for i, x in enumerate(inputs[states:])
    ]
    # In ONNX the body sees no scan axis. PopART's sees one of length 1, and its results are joined along theirs.
    declared = body.input[states]
    if declared.type.tensor_type.HasField("shape"):
        keeps_axis = len(declared.type.tensor_type.shape.dim) == inputs[states].rank
    else:
        keeps_axis = not declared.HasField("type") and (follows_popart(node) or is_from_builder(node.proto))

    def step(index: Value, carried: Sequence[Value]) -> Sequence[Value]:
        items = [_item(x, index) for x in sequences]
        if keeps_axis:
            items = [
                move_axis(x.reshape([1, *x.shape]), 0, setting("scan_input_axes", i) % (x.rank + 1))
                for i, x in enumerate(items)
            ]
        return node.importer.inline(body, [*carried, *items])

    results = _repeat(node, body, _common_length(sequences), inputs[:states], step)
    outputs = list(results[:states])
    for i, stacked in enumerate(results[states:]):
        joined = keeps_axis and stacked.rank > 1
        axis = normalise_axis(setting("scan_output_axes", i), stacked.rank - joined)
        y = move_axis(_flipped(stacked, setting("scan_output_directions", i)), 0, axis)
        outputs.append(
            y.reshape([*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :]]) if joined else y
        )
    return outputs


@converts("PackedDataBlock", domain=GRAPHCORE)
def packed_data_block(node: OnnxNode, *inputs: Value) -> Value:
    """Unpack sequences into padded batches, run the callback on each batch, and pack its results."""
    longest, batch, body = node["maxSequenceLengths"], node["callbackBatchSize"], node["callback"]
    check(
        len(inputs) == 3 * len(longest) + 2 and len(body.output) == 1,
        f"PackedDataBlock needs data, offsets and lengths for each of its {len(longest)} maxSequenceLengths, then the "
        f"result's offsets and lengths, and a callback with one output. It has {len(inputs)} inputs.",
    )
    padded = [
        Gather(0)(data, _positions(offsets, lengths, length, data.shape[0]))
        for data, offsets, lengths, length in zip(inputs[::3], inputs[1::3], inputs[2::3], longest)
    ]
    count = _common_length(padded)
    check(
        batch > 0 and count % batch == 0, f"callbackBatchSize ({batch}) must divide the number of sequences ({count})."
    )
    batches = [x.reshape([count // batch, batch, *x.shape[1:]]) for x in padded]
    (results,) = _repeat(
        node,
        body,
        count // batch,
        [],
        lambda index, _: node.importer.inline(body, [_item(x, index) for x in batches]),
    )
    check(results.rank > 2 and results.shape[1] == batch, f"The callback must return {batch} sequences.")
    empty = full([node["resultSize"], *results.shape[3:]], results.dtype, 0)
    positions = _positions(inputs[-2], inputs[-1], results.shape[2], node["resultSize"])
    return Scatter(0)(empty, positions, results.reshape([count, *results.shape[2:]]))


def _repeat(
    node: OnnxNode,
    proto: onnx.GraphProto,
    count: int,
    initial: Sequence[Value],
    step: Iteration,
    conditional: bool = False,
) -> Sequence[Value]:
    """Return the last carried values, then the other results of each step, stacked along a new first axis."""
    with node.importer.subgraph(proto.name or "body") as body:
        carried = [body.add_input(f"{body.name}/carried", x.type) for x in initial]
        index = node.importer.count_iterations()
        results = step(index, carried)
        check(len(results) >= len(carried), f"The body must return its {len(carried)} carried values first.")
        pieces = [y.reshape([1, *y.shape]) for y in results[len(carried) :]]
        stacks = [body.add_input(f"{body.name}/stack", y.type.with_shape([count, *y.shape[1:]])) for y in pieces]
        filled = [DynamicUpdate((0,))(stack, index, y) if count else stack for stack, y in zip(stacks, pieces)]
        body.outputs = cast(list[Tensor], [*results[: len(carried)], *filled, index + 1])
        body.inputs = [*carried, *stacks, index]
    zeros = [full(x.shape, x.dtype, 0) for x in (*stacks, index)]
    return node.importer.add_control(Loop(body, count, conditional), *initial, *zeros)[:-1]


def _trip_count(node: OnnxNode, limit: Value | None) -> int | None:
    if limit is None:
        return None
    check(limit.type.size == 1, f"The trip count must be one integer, but it is {limit.type}.")
    count = node.importer.statics.value_or_none(limit)
    return None if count is None else max(0, int(count.item()))


def _constant_condition(node: OnnxNode, condition: Value) -> np.ndarray | None:
    """Return the condition's value, if constant. Frozen initializers count only in a session, when that is settled."""
    if node.shapes_only:
        return node.importer.statics.known(condition)
    return node.importer.statics.value_or_none(condition, freeze=False)


def _flag(condition: Value) -> Value:
    check(condition.type.size == 1, f"A Loop's condition must have one element, but it is {condition.type}.")
    return condition.reshape(()).astype(BOOL)


def _flipped(x: Value, backwards: int) -> Value:
    return sliced(x, {0: slice(None, None, -1)}) if backwards else x


def _common_length(sequences: Sequence[Value]) -> int:
    lengths = [x.shape[0] for x in sequences]
    check(len(set(lengths)) == 1, f"The sequences must be equally many or long, but their lengths are {lengths}.")
    return lengths[0]


def _item(sequence: Value, index: Value) -> Value:
    return DynamicSlice((0,), (1,))(sequence, index).reshape(sequence.shape[1:])


def _positions(offsets: Value, lengths: Value, longest: int, size: int) -> Value:
    """Where each sequence's entries lie among `size` packed ones. Padding lies out of range."""
    steps = constant(np.arange(longest, dtype=INT32))
    first, length = (x.astype(INT32).reshape([x.type.size, 1]) for x in (offsets, lengths))
    return where(steps < length, first + steps, size)


def _check_on_one_ipu(callee: onnx.GraphProto, ipu: int) -> None:
    for inner in all_nodes(callee.node):
        if inner.op_type == "Constant":
            continue
        op = (
            f"Op Op({inner.name or inner.op_type}, inputs=[{', '.join(inner.input)}], "
            f'outputs=[{", ".join(inner.output)}]) in subgraph "{callee.name}"'
        )
        own = next((attribute.i for attribute in inner.attribute if attribute.name == VIRTUAL_GRAPH), None)
        check(
            own is not None,
            f"{op} does not have a virtual graph id. When pipelining, subgraph ops must have a virtual graph id set.",
        )
        check(
            own == ipu,
            f"The virtual graph id ({own}) for {op} does not match the virtual graph id ({ipu}) of the calling op. "
            "When pipelining, subgraph ops must have a virtual graph id matching the calling op.",
        )

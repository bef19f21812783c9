"""Importing a whole ONNX model: its initializers, its streams, and the Graph of one micro-batch."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.shape import Detach
from ipusim.state import Variable
from ipusim.types import TensorType, check, is_float
from poprep.compiler import reserved
from poprep.compiler.building import read_before_update, read_through
from poprep.compiler.groups import GroupRule
from poprep.compiler.training.model import Model
from poprep.host.weightless import is_placeholder
from poprep.onnx.converters.custom import converter_for
from poprep.onnx.export_losses import check_export
from poprep.onnx.functions import inlined
from poprep.onnx.importer import Importer, ImportSettings
from poprep.onnx.marks import BROADCAST_KEY, metadata, sharings
from poprep.onnx.registry import CONVERTERS, GRAPHCORE, ONNX, schema_of
from poprep.onnx.structure import all_graphs, all_nodes, describe, sorted_nodes, used_names
from poprep.onnx.tensors import attribute_value, device_dtype, narrowed, static_type, to_array
from poprep.onnx.trainable import untrained

OPSETS = range(6, onnx.defs.onnx_opset_version() + 1)
_NEWEST_READ = min(29, OPSETS[-1])
"""The converters know each op's attributes up to this opset."""


def import_model(proto: onnx.ModelProto, settings: ImportSettings) -> Model:
    """Build the Graph of one micro-batch. Raise popart_exception for a model that cannot be run."""
    proto = inlined(proto)
    source, importer = proto.graph, Importer(settings, opsets_of(proto))
    _check_supported(proto)
    importer.slice_bounds = _slice_bounds(source)
    values = initial_values(proto)
    saved_state = {name: values.pop(name) for name in saved_state_names(source)}
    roles, shared, broadcast = untrained(proto), sharings(proto), metadata(proto, BROADCAST_KEY)
    updated = {name for node in all_nodes(source.node) if node.op_type == "CopyVarUpdate" for name in node.input[:1]}
    for name, data in values.items():
        fixed = roles.get(name) == "constant" or (settings.constant_weights and name not in updated)
        _add_initializer(importer, name, data, shared.get(name, GroupRule()), fixed)
    for value in source.input:
        if value.name not in values and value.name not in saved_state:
            _add_stream(importer, value, value.name in broadcast)
    for node in sorted_nodes(source.node):
        importer.convert(node)
    for name in (name for name in values if settings.training and roles.get(name) == "buffer"):
        _stop_gradients(importer.graph, importer.tensors[name])
    for name in sorted(updated & values.keys()):
        read_before_update(importer.graph, importer.tensors[name])
    # What turned out to be a shape or an axis is not computed again on the device.
    for graph in importer.ir.graphs.values():
        importer.statics.fold(list(graph.nodes))
    if settings.training:
        trained = (name for name in values if name not in roles and importer.tensors[name].variable)
        check_export(proto, {name: values[name] for name in trained if is_float(values[name].dtype)})
    folded = frozenset(name for name in values if importer.tensors[name] in importer.statics.needed)
    absent = sorted(name for name in folded if is_placeholder(values[name]))
    check(
        not absent, f"The values of {absent} decide shapes in the model, so its data file is needed even for a report."
    )
    sequences = frozenset(name for name, tensor in importer.tensors.items() if tensor in importer.sequences)
    return Model(importer.ir, importer.graph, importer.tensors, importer.seeds, saved_state, folded, sequences)


def saved_state_names(graph: onnx.GraphProto) -> set[str]:
    """The initializers that are an earlier session's optimizer state, rather than part of the model."""
    used = {x.name for x in graph.output}.union(*map(used_names, graph.node))
    return {tensor.name for tensor in graph.initializer if tensor.name.startswith(reserved.SAVED_STATE)} - used


def initial_values(proto: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Each initializer's value in its device type, without converting any node. The arrays may be read-only."""
    bounds = _slice_bounds(proto.graph)
    return {t.name: narrowed(to_array(t), t.name, saturate=t.name in bounds) for t in proto.graph.initializer}


def opsets_of(proto: onnx.ModelProto) -> dict[str, int]:
    """Return the version of each domain. The default domain is spelled `ai.onnx`."""
    return {entry.domain or ONNX: entry.version for entry in proto.opset_import}


def _check_supported(proto: onnx.ModelProto) -> None:
    opsets = opsets_of(proto)
    version = opsets.get(ONNX, OPSETS[0])
    check(
        version >= OPSETS[0], f"The model has ONNX opset {version}. Export it with opset {OPSETS[0]} to {OPSETS[-1]}."
    )
    if version > _NEWEST_READ:
        for node in all_nodes(proto.graph.node):
            _check_newer_attributes(node, version)
    unknown = [node for node in all_nodes(proto.graph.node) if not converter_for(node, opsets)]
    if not unknown:
        return
    lines = [f"  {describe(n)}, {n.domain or ONNX} opset {opsets.get(n.domain or ONNX, 1)}" for n in unknown]
    remedy = "popart.getSupportedOperations(False) lists the supported ops."
    if any(node.domain not in ("", ONNX, GRAPHCORE) for node in unknown):
        remedy += " A custom op needs a Python definition: see help(poprep.CustomOp)."
        remedy += " `poprep stub-library PATH` takes the place of its C++ library."
    raise popart_exception("\n".join(["Unsupported ops in the model:", *lines, remedy]))


def _check_newer_attributes(node: onnx.NodeProto, version: int) -> None:
    """Converters would overlook an attribute that is newer than they are, so it must have its default value."""
    if (node.domain or ONNX, node.op_type) not in CONVERTERS or not schema_of(node, _NEWEST_READ):
        return
    known, newer = (onnx.defs.get_schema(node.op_type, opset).attributes for opset in (_NEWEST_READ, version))
    for attribute in node.attribute:
        if attribute.name in newer.keys() - known.keys():
            default, value = newer[attribute.name].default_value, attribute_value(attribute)
            check(
                default.type and attribute_value(default) == value,
                f"The attribute {attribute.name}={value!r} of {describe(node)} is newer than opset {_NEWEST_READ}. "
                f"Export the model with opset {OPSETS[0]} to {_NEWEST_READ} rather than {version}.",
            )


def _stop_gradients(graph: Graph, variable: Tensor) -> None:
    for node in dict.fromkeys(variable.consumers):
        writes = node.writes_to(variable)
        if not writes and node.graph is graph and node.op.differentiable and is_float(variable.dtype):
            read_through(Detach(), variable, [node])


def _slice_bounds(graph: onnx.GraphProto) -> set[str]:
    nodes = list(all_nodes(graph.node))
    uses = Counter(name for node in nodes for name in node.input)
    uses.update(output.name for inner in all_graphs(graph) for output in inner.output)
    bounds = Counter(name for node in nodes if node.op_type == "Slice" for name in node.input[1:])
    return {name for name, count in bounds.items() if count == uses[name]}


def _add_initializer(importer: Importer, name: str, data: np.ndarray, sharing: GroupRule, fixed: bool) -> None:
    ir = importer.ir
    grouping, shape = sharing.grouping(ir.replicas), sharing.shape_on_replica(data.shape, ir.replicas, name)
    one_copy = grouping.count == 1 and not (sharing.all_replicas and ir.replicas > 1)
    tensor: Tensor
    if one_copy and fixed:
        tensor = ir.main.constant(data, name)
    else:
        variable = Variable(name, TensorType(shape, data.dtype), grouping, all_replicas=sharing.all_replicas)
        tensor = ir.main.add_variable(variable, data)
    importer.statics.weights.add(tensor)
    importer.bind(name, tensor)


def _add_stream(importer: Importer, value: onnx.ValueInfoProto, broadcast: bool) -> None:
    name, settings = value.name, importer.settings
    given = settings.input_types.get(name) or static_type(value.type) or _refuse_unknown_shape(value)
    type = given.with_dtype(device_dtype(given.dtype))
    if not settings.narrow_integers and type != given:
        raise popart_exception(
            f"Unsupported data type {given.dtype.name.upper()} for input '{name}': an IPU has no 64-bit integers. "
            "Leave enableSupportedDataTypeCasting on, or use 32 bits."
        )
    importer.bind(name, importer.add_input(name, type, broadcast))


def _refuse_unknown_shape(value: onnx.ValueInfoProto) -> TensorType:
    dims = value.type.tensor_type.shape.dim
    lengths = [str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?" for dim in dims]
    unknown = next((text for text, dim in zip(lengths, dims) if dim.dim_value < 0 or not dim.HasField("dim_value")), "")
    cause = f"it has shape [{', '.join(lengths)}], which uses an unknown value '{unknown}'"
    raise popart_exception(
        f"Input tensor '{value.name}' must be specified in InputShapeInfo, as "
        f"{cause if unknown else 'the model gives it no type or no shape'}."
    )

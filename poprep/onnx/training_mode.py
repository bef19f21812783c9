"""What an export leaves out of a module's training mode, and putting it back where the file shows it."""

from __future__ import annotations

from collections import Counter

import onnx
from onnx.helper import make_attribute

from poprep.onnx.marks import DETACHED, PADDING_INDEX, UNBIASED_VARIANCE
from poprep.onnx.pytorch_notes import call_of
from poprep.onnx.structure import all_nodes, remove_named


def has_fixed_statistics(node: onnx.NodeProto) -> bool:
    """Tell whether this is a batch norm in inference mode, though its module is not known to have been in that mode."""
    call = call_of(node)
    meant = call.function.endswith("_no_training") or ("batch_norm" in call.function and "False" in call.arguments[5:6])
    return node.op_type == "BatchNormalization" and len(node.output) == 1 and not meant


def lost_padding_index(node: onnx.NodeProto) -> int | None:
    """The row of an embedding that should get no gradient, but would."""
    call = call_of(node)
    if (node.op_type, call.function) != ("Gather", "embedding") or _has(node, PADDING_INDEX):
        return None
    index = call.argument(2, "padding_idx") or ""
    return int(index) if index.isdecimal() else None


def is_lost_detach(node: onnx.NodeProto) -> bool:
    """Tell whether this node should stop gradients, but does not."""
    return (node.op_type, call_of(node).function) == ("Identity", "detach") and not _has(node, DETACHED)


def is_in_attention_with_dropout(node: onnx.NodeProto) -> bool:
    """Tell whether the node is part of an attention that should drop some of its probabilities."""
    call = call_of(node)
    return call.function == "scaled_dot_product_attention" and call.argument(4, "dropout_p") not in (None, "0", "0.0")


def is_switched_off_dropout(node: onnx.NodeProto) -> bool:
    """The exporter gives an attention's Dropout no training mode, and its optimiser then removes the node."""
    return node.op_type == "Dropout" and not any(node.input[2:]) and is_in_attention_with_dropout(node)


def restore_training_mode(graph: onnx.GraphProto, opset: int) -> None:
    """Mend the batch norms, embeddings, detaches and dropouts that the functions above find."""
    uses = Counter(name for node in all_nodes(graph.node) for name in node.input)
    switches = []
    for node in all_nodes(graph.node):
        if has_fixed_statistics(node):
            _use_batch_statistics(node, opset)
            if call_of(node).function:
                node.attribute.append(make_attribute(UNBIASED_VARIANCE, 1))
                _separate_statistics(node, graph, uses)
        elif (index := lost_padding_index(node)) is not None:
            node.attribute.append(make_attribute(PADDING_INDEX, index))
        elif is_lost_detach(node):
            node.attribute.append(make_attribute(DETACHED, 1))
        elif is_switched_off_dropout(node):
            node.input[:] = [*node.input[:2], f"{node.output[0]}/training_mode"]
            switches.append(node.input[2])
    on = onnx.helper.make_tensor("", onnx.TensorProto.BOOL, [], [True])
    for name in switches:
        graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=on))


def _use_batch_statistics(node: onnx.NodeProto, opset: int) -> None:
    has_flag = opset >= 14
    statistics = ["running_mean", "running_var", *([] if has_flag else ["saved_mean", "saved_var"])]
    node.output.extend(f"{node.output[0]}/{name}" for name in statistics)
    remove_named(node.attribute, {"training_mode", "is_test"})
    if has_flag and not node.domain:
        node.attribute.append(make_attribute("training_mode", 1))


def _separate_statistics(node: onnx.NodeProto, graph: onnx.GraphProto, uses: Counter[str]) -> None:
    """The optimiser stores equal tensors once. Moving a fresh running mean would then move a bias of zeros too."""
    for position, tensor in enumerate(call_of(node).tensors[3:5], 3):
        name = node.input[position]
        is_own = tensor == "b_" + name.replace(".", "_").lower()
        if uses[name] > 1 and not is_own and (shared := next((x for x in graph.initializer if x.name == name), None)):
            graph.initializer.append(shared)
            graph.initializer[-1].name = node.input[position] = f"{node.output[0]}/{tensor}"


def _has(node: onnx.NodeProto, attribute: str) -> bool:
    return any(given.name == attribute for given in node.attribute)

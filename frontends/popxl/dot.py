"""An Ir in Graphviz's DOT language."""

from __future__ import annotations

from ipusim.graph import Ir


def to_dot(ir: Ir) -> str:
    """Return a drawing of every graph in Graphviz's DOT language."""
    lines = ["digraph ir {"]
    for number, graph in enumerate(ir.graphs.values()):
        lines.append(f"subgraph cluster_{number} {{ label={_quoted(graph.name or 'main')};")
        lines += [f"{_quoted(f'tensor {x.id}')} [label={_quoted(repr(x))}];" for x in graph.tensors.values()]
        for node in graph.nodes:
            lines.append(f"op{node.serial} [shape=box, label={_quoted(node.op.name)}];")
            lines += [f"{_quoted(f'tensor {x.id}')} -> op{node.serial};" for x in node.inputs]
            lines += [f"op{node.serial} -> {_quoted(f'tensor {y.id}')};" for y in node.outputs]
        lines.append("}")
    return "\n".join([*lines, "}\n"])


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

"""The packages' structure, beyond the layers that import-linter checks."""

import ast
import graphlib

import pytest

from tests.sources import FRONT_ENDS, modules


def imported_by(node):
    """Yield the modules that a tree imports when it runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield name if (name := f"{node.module}.{alias.name}") in modules() else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported_by(tree)) - {name} for name, tree in modules().items()}
    # Upstream's API has two circles. A Tensor's methods are ops, which take Tensors, so it imports them late.
    statements = modules()["popxl.tensor.base"].body
    graph["popxl.tensor.base"] = {
        name for node in statements if isinstance(node, ast.Import | ast.ImportFrom) for name in imported_by(node)
    }
    # And in its private IR, graphs, ops and tensors return each other. They find each other through their package.
    for name in ("node", "op", "tensor"):
        graph[f"popart.bindings.{name}"].discard("popart.bindings")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def private_names_read(tree):
    """Yield the private attributes that a module takes from other objects than `self` and `cls`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
        else:
            continue
        if isinstance(name, str) and name.startswith("_") and not name.endswith("__"):
            yield name


def attributes_defined(tree):
    """Yield the methods and fields of a module's classes."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield ast.unparse(node).removeprefix("self.")


def test_the_packages_below_the_front_ends_read_no_private_field_of_theirs():
    front_ends = tuple(path.name for path in FRONT_ENDS)
    theirs = {x for name, tree in modules().items() if name.startswith(front_ends) for x in attributes_defined(tree)}
    theirs.discard("_replace")  # Every named tuple has one.
    found = {
        f"{name}: {attribute}"
        for name, tree in modules().items()
        if not name.startswith(front_ends)
        for attribute in theirs.intersection(private_names_read(tree)).difference(attributes_defined(tree))
    }
    assert sorted(found) == []

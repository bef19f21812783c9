"""The syntax trees of the installed packages, for tests of the source itself."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
FRONT_ENDS = sorted({path.parent for path in ROOT.glob("frontends/*/*.py")})
PACKAGES = [ROOT / "ipusim", ROOT / "poprep", *ROOT.glob("*/poprep_*/"), *FRONT_ENDS]


@cache
def modules():
    """Return the syntax tree of each module, by its name."""
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_bytes()
        )
        for package in PACKAGES
        for path in package.rglob("*.py")
    }


@cache
def strings(tree):
    """Return the texts that a module computes with, which leaves out its docstrings."""
    nodes = list(ast.walk(tree))
    statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str) and x not in statements]

import ast
import inspect
import subprocess
import sys

import poprep
from tests.sources import modules

PACKAGES = ("popart", "popdist", "poptorch", "popxl", "popxl.ops", "popxl.ops.collectives", "popxl.transforms")


def test_type_checkers_see_each_lazy_export_where_it_really_is():
    block = next(x for x in ast.parse(inspect.getsource(poprep)).body if isinstance(x, ast.If))
    assert {alias.name: line.module for line in block.body for alias in line.names} == poprep._EXPORTS
    assert set(poprep._EXPORTS) <= set(poprep.__all__) <= set(dir(poprep))
    assert [getattr(poprep, name).__name__ for name in poprep.__all__] == poprep.__all__


def test_importing_the_front_ends_loads_no_library_that_only_some_programs_need():
    code = "import sys, popart, popdist, popxl; print({'h5py', 'llvmlite', 'mpi4py.MPI', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_type_checkers_take_the_front_ends_names_for_exports():
    """In a typed package, an import is private unless `__all__` lists it, or it has a star or reads `x as x`."""
    private = [
        f"{name}.{alias.name}"
        for name, tree in modules().items()
        if name in PACKAGES and "__all__" not in ast.unparse(tree)
        for line in tree.body
        if isinstance(line, ast.ImportFrom) and line.module.startswith("pop")
        for alias in line.names
        if alias.name != "*" and not alias.asname
    ]
    assert private == []

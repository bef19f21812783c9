import ast
import inspect
import subprocess
import sys
from importlib import import_module

import pytest

from tests.sources import modules

PACKAGES = ("popart", "popdist", "poptorch", "popxl", "popxl.ops", "popxl.ops.collectives", "popxl.transforms")


@pytest.mark.parametrize("package", ["poprep", "poprep.testing", "ipusim.kernels"])
def test_type_checkers_see_each_lazy_export_where_it_really_is(package):
    package = import_module(package)
    block = next(x for x in ast.parse(inspect.getsource(package)).body if isinstance(x, ast.If))
    seen = {alias.name: getattr(import_module(line.module), alias.name) for line in block.body for alias in line.names}
    assert seen == {name: getattr(package, name) for name in seen}
    assert set(getattr(package, "__all__", seen)) - {"rank"} == set(seen) <= set(dir(package))


def test_importing_the_front_ends_loads_no_library_that_only_some_programs_need():
    code = "import sys, popart, popdist, popxl; print({'h5py', 'llvmlite', 'mpi4py.MPI', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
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

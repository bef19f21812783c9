"""Applications that import their own C++ ops, as Graphcore's examples do."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import poprep
import popxl
from ipusim.errors import popart_exception
from poprep.addons import bindings, cpp_modules
from poprep.addons.ops import AllGatherStrided
from popxl.context import get_current_context
from tests.frontends.popxl.programs import per_replica, values

cppimport = pytest.importorskip("cppimport")

SOURCE = "// cppimport\n#include <popart/op.hpp>\n"


@pytest.fixture(autouse=True)
def application(tmp_path, monkeypatch):
    """A package `app` on the path, with cppimport's hook installed after poprep's."""
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").touch()
    (tmp_path / "app" / "binding.cpp").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(cpp_modules, "_bound", {})
    monkeypatch.setattr(cpp_modules, "sources", {})
    importlib.reload(importlib.import_module("cppimport.import_hook"))
    with popxl.Ir(2).main_graph:
        yield tmp_path / "app"
    for name in [name for name in sys.modules if name.partition(".")[0] == "app"]:
        del sys.modules[name]


class Affine(poprep.CustomOp):
    slope: float
    shift_by: float = 0.0

    def forward(self, x):
        return x * self.slope + self.shift_by


def add(create, tensors, *attributes, **named):
    context = get_current_context()
    inputs = {index: tensor.id for index, tensor in enumerate(tensors)}
    settings = context._get_op_settings("op")
    arguments = (context.graph._pb_graph, inputs, {0: context.graph._create_tensor_id("y")}, *attributes)
    op = create(*arguments, settings=settings, **named) if named else create(*arguments, settings)
    context._op_created(op)
    return popxl.Tensor._from_pb_tensor(op.outTensor(0))


def test_a_class_of_the_same_name_takes_attributes_by_position_keyword_or_struct():
    from app import binding

    x = [popxl.variable(1.0)]
    params = binding.AffineParams(4.0)
    params.shiftBy = 0.5
    results = [
        add(binding.AffineOp.createOpInGraph, x, 2.0, 1.0),
        add(binding.AffineOp.createOpInGraph, x, shiftBy=-1.0, slope=3.0),
        add(binding.Affine.create_op_in_graph, x, params=params),
    ]
    assert values(*results) == [[3, 3], [2, 2], [4.5, 4.5]]


@pytest.mark.parametrize("module", ["binding", "app.binding"])
def test_a_class_of_another_name_can_be_bound(module):
    Affine.bind_to(f"{module}.ScaleOp")
    binding = cppimport.imp("app.binding")
    assert values(add(binding.ScaleOp.createOpInGraph, [popxl.variable(2.0)], 3.0)) == [[6, 6]]


def test_a_bound_module_needs_no_source_and_gets_groupings():
    AllGatherStrided.bind_to("app.prebuilt.GatherOp")
    from app import prebuilt

    group = popxl.gir().replica_grouping()._pb_replica_grouping
    y = add(prebuilt.GatherOp.createOpInGraph, [per_replica(np.float32([[1], [2]]))], group)
    assert values(y) == [[[1, 2], [1, 2]]]


def test_an_op_with_no_definition_gets_advice(application):
    (application / "indirect.cpp").write_text('// cppimport\n#include "op.hpp"\n')
    (application / "op.hpp").write_text(SOURCE)
    from app import indirect

    with pytest.raises(popart_exception, match=r"app.indirect.FancyOp is an op written in C\+\+.*class Fancy\(poprep"):
        add(indirect.FancyOp.createOpInGraph, [popxl.variable(1.0)])
    with pytest.raises(popart_exception, match="replace this call with Python"):
        indirect.run_pattern()


@pytest.mark.parametrize(("attributes", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"slope": 2}), ((1,), {"z": 2})])
def test_attributes_that_do_not_fit_are_refused(attributes, named):
    from app import binding

    with pytest.raises(popart_exception, match=r"Affine has the fields \['slope', 'shift_by'\]"):
        add(binding.AffineOp.createOpInGraph, [popxl.variable(1.0)], *attributes, **named)


def test_a_target_needs_a_module():
    with pytest.raises(ValueError, match="a module and a class"):
        Affine.bind_to("AffineOp")


def test_other_cpp_is_left_to_cppimport(application, monkeypatch):
    (application / "plain.cpp").write_text("// cppimport\n#include <vector>\n")

    def build(*arguments):
        raise RuntimeError("compiling")

    monkeypatch.setattr("cppimport.importer.build_safely", build)
    with pytest.raises(RuntimeError, match="compiling"):
        cppimport.imp("app.plain")


def test_the_shipped_rotation_replaces_only_the_kernel_that_it_equals(application, monkeypatch):
    from app import binding

    file, _, name = bindings._KERNELS["RotaryPosEmbedOp"]
    (kernel := application / file).write_bytes(b"rotate\nhalves\n")
    monkeypatch.setitem(bindings._KERNELS, "RotaryPosEmbedOp", (file, bindings.kernel_digest(kernel), name))
    x, sin, cos = (popxl.constant(np.float32(a)) for a in ([[[[1, 2, 3, 4, 5]]]], [[[1, 0]]], [[[0, 1]]]))

    kernel.write_bytes(b"rotate\r\nhalves\r\n")
    (y,) = values(add(binding.RotaryPosEmbedOp.createOpInGraph, [x, sin, cos], 4))
    assert np.ravel(y[0]).tolist() == [-3, 2, 1, 4, 5]  # Features 0 and 2 turn by a right angle.

    kernel.write_bytes(b"rotate\nneighbours\n")
    with pytest.raises(popart_exception, match=r"written in C\+\+"):
        add(binding.RotaryPosEmbedOp.createOpInGraph, [x, sin, cos], 4)


@pytest.mark.parametrize("imports", ["popxl, cppimport.import_hook", "cppimport.import_hook, popxl"])
def test_cppimport_may_be_imported_before_or_after_and_the_ops_load_on_first_use(application, imports):
    program = (
        f"import sys, {imports}; from app import binding; loaded = lambda: 'poprep.addons.ops' in sys.modules;"
        "print(loaded(), binding.AffineParams(slope=2).slope, loaded())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=application.parent, text=True)
    assert output.split() == ["False", "2", "True"]


def test_a_program_without_cpp_gets_no_stand_ins_and_without_cppimport_no_hook():
    program = """
import importlib.util, sys
found = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "cppimport" else found(name, *rest)
import popart, popxl
print([x for x in sys.meta_path if "poprep" in type(x).__module__])
print([name for name in sys.modules if name.startswith(("popxl_addons", "cppimport"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["[]", "[]"]


def test_a_library_that_needs_the_sdk_is_built_empty_and_only_once(application):
    program = """
import ctypes
from cppimport.importer import build_safely, is_build_needed, setup_module_data
import popart
module = setup_module_data("binding", "app/binding.cpp")
print(is_build_needed(module))
build_safely("app/binding.cpp", module)
ctypes.CDLL(module["ext_path"])
print(is_build_needed(module))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=application.parent, text=True)
    assert output.split() == ["True", "False"]


def test_the_sdk_s_version_is_poprep_s():
    from app import binding

    assert poprep.__version__ in binding.sdk_version_hash()

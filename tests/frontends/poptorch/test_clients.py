"""What poptorch_geometric, optimum-graphcore and Graphcore's applications use besides the documented names."""

import importlib.util

import pytest
import scipy.interpolate
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import _substitutions
from poptorch._utils import combine_batch_tensors_gen
from tests.frontends.poptorch.support import Function, on_device


def test_hooks_can_name_scopes_and_forward_can_cast():
    def widened(w, x):
        return poptorch.identity_loss(torch.ops.poptorch.internal_cast(w * x, "FLOAT") * 1e5, "sum")

    model, x = Function(widened, nn.Parameter(torch.ones(1).half())), torch.ones(1).half()
    model.register_forward_pre_hook(lambda *_: torch.ops.poptorch.push_name_scope("wide"))
    model.register_forward_hook(lambda *_: torch.ops.poptorch.pop_name_scope())
    executor = poptorch.inferenceModel(nn.Sequential(model, nn.ReLU()))
    assert executor(x).item() == model(x).item() == 1e5
    names = executor.getTensorNames()
    assert any("wide/Mul" in name for name in names)
    assert ["wide" in name for name in names if "Relu" in name] == [False]


def test_a_cast_passes_gradients_and_refuses_an_unknown_type():
    weight = nn.Parameter(torch.ones(1))
    model = Function(
        lambda w: poptorch.identity_loss(torch.ops.poptorch.internal_cast(w, "FLOAT16") * 2, "sum"), weight
    )
    poptorch.trainingModel(model, optimizer=torch.optim.SGD([weight], 1))()
    assert weight.item() == -1
    with pytest.raises(AssertionError, match=r"FLOAT16.*not 'half'"):
        torch.ops.poptorch.internal_cast(weight, "half")


def test_an_executor_shows_its_model_and_the_arguments_that_it_was_compiled_for():
    executor = poptorch.inferenceModel(model := nn.Linear(2, 2))
    assert executor._user_model is model and executor._executable_inputs is None
    executor(input=torch.ones(3, 2))
    assert [x.shape for x in executor._executable_inputs.args] == [(3, 2)]
    executor.destroy()
    assert executor._executable_inputs is None


def test_substitutions_hold_only_while_a_model_is_recorded(monkeypatch):
    monkeypatch.setattr(_substitutions, "_managers", [])
    monkeypatch.setattr(torch.utils.data.Sampler, "__init__", object.__init__)
    calls, tanh = [], nn.Tanh.forward

    class Manager:
        def replace(self):
            calls.append("replace")
            nn.Tanh.forward = nn.Identity.forward

        def restore(self):
            nn.Tanh.forward = tanh

    module = importlib.util.find_spec("poptorch._poplar_executor").loader.load_module()
    module._OverwriteContextManager.registerSubsitutionManager(Manager)
    assert isinstance(torch.utils.data.Sampler([1, 2]), torch.utils.data.Sampler)
    executor = poptorch.inferenceModel(nn.Tanh())
    assert isinstance(executor, poptorch.PoplarExecutor)
    assert [executor(torch.tensor([x])).item() for x in (2.0, 3.0)] == [2, 3]
    assert calls == ["replace"] and nn.Tanh.forward is tanh
    with pytest.raises(ZeroDivisionError):
        on_device(lambda x: 1 / 0, torch.ones(1))
    assert nn.Tanh.forward is tanh


def test_micro_batches_are_joined_tensor_by_tensor():
    batches = [[torch.tensor([[n, n]]), torch.tensor(n)] for n in (1, 2)]
    assert [x.tolist() for x in combine_batch_tensors_gen(batches)] == [[[1, 1], [2, 2]], [1, 2]]


@pytest.fixture(scope="module")
def extensions():
    """The two packages' ops, with their schemas and no kernels."""
    scatter, spline = (torch.library.Library(name, "FRAGMENT") for name in ("torch_scatter", "torch_spline_conv"))
    for name, results in {"max": "(Tensor, Tensor)", "min": "(Tensor, Tensor)", "mul": "Tensor"}.items():
        scatter.define(f"scatter_{name}(Tensor src, Tensor index, int dim, Tensor? out, int? size) -> {results}")
    spline.define("spline_basis(Tensor pseudo, Tensor sizes, Tensor is_open, int degree) -> (Tensor, Tensor)")
    spline.define("spline_weighting(Tensor x, Tensor weight, Tensor basis, Tensor index) -> Tensor")
    yield torch.ops
    del scatter, spline


def test_a_scattered_extreme_has_a_place_which_alone_gets_the_gradient(extensions):
    source, index = torch.tensor([[-3.0, -1.0, -1.0, 5.0]]), torch.tensor([0, 0, 0, 2])

    def largest(w, index):
        y, places = extensions.torch_scatter.scatter_max(w, index, -1, None, 3)
        return y, places, poptorch.identity_loss(y, "sum")

    model = Function(largest, nn.Parameter(source.clone()))
    y, places, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(index)
    assert (y.tolist(), places.tolist()) == ([[-1, 0, 5]], [[1, 4, 3]])
    assert (source - model.weights[0]).tolist() == [[0, 1, 0, 1]]

    def others(x, index):
        into = extensions.torch_scatter.scatter_min(x, index, 1, torch.full((1, 3), 2.0), None)
        return *into, extensions.torch_scatter.scatter_mul(x, index, 1, None, 3)

    assert [y.tolist() for y in on_device(others, source, index)] == [[[-3, 2, 2]], [[0, 4, 4]], [[-3, 1, 5]]]


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_a_spline_convolution_weighs_by_b_splines(extensions, degree):
    torch.manual_seed(0)
    pseudo, x, weight = torch.rand(6, 2), torch.randn(6, 3), torch.randn(20, 3, 2)

    def convolve(pseudo, x, weight, sizes, is_open):
        basis = extensions.torch_spline_conv.spline_basis(pseudo, sizes, is_open, degree)
        return extensions.torch_spline_conv.spline_weighting(x, weight, *basis)

    def splines(at, count):
        return torch.tensor(scipy.interpolate.BSpline.design_matrix(at, range(-degree, count + 1), degree).toarray())

    open_ = splines(pseudo[:, 0] * (5 - degree), 5)
    closed = splines(pseudo[:, 1] * 4, 4 + degree)
    closed = torch.zeros(6, 4).double().index_add(1, torch.arange(4 + degree) % 4, closed)
    expected = torch.einsum("ea,eb,ei,baio->eo", open_.float(), closed.float(), x, weight.reshape(4, 5, 3, 2))
    assert_close(on_device(convolve, pseudo, x, weight, torch.tensor([5, 4]), torch.tensor([1, 0]).byte()), expected)

"""What the nodes of a recording say about the calls that they come from."""

import inspect

import pytest
import torch

import popart
import poprep.testing
import poptorch


class Summed(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return poptorch.identity_loss(self.layer(x), "sum")


@pytest.mark.parametrize("layer", [torch.nn.Linear(3, 2), torch.nn.Linear(3, 2, False), torch.nn.Conv1d(2, 2, 1)])
@pytest.mark.parametrize("size, factor", [(1e-3, 4), (500, 1 / 4)])
def test_loss_scaling_follows_the_gradients_of_products(layer, size, factor):
    options = poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    products = popart.GradientTensorTrackingMethod.ConvAndMatmulGradients
    options._Popart.set("automaticLossScalingSettings.gradientTensorTrackingMethod", int(products))
    model = Summed(layer).half()
    executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=0, loss_scaling=512))
    for _ in range(2):
        executor(torch.full((1, 2, 3), size, dtype=torch.half))
    assert poprep.testing.replica_values(executor, "lossScaleUpdateFactor")[0] == factor


def test_a_message_names_the_module_and_the_calls_that_led_to_the_op():
    class Pick(torch.nn.Module):
        def forward(self, index):
            return torch.arange(3.0)[index]

    executor = poptorch.inferenceModel(Summed(Pick()), poptorch.Options().disableModuleNamescope())
    inner, outer = (f"{__file__}:{inspect.getsourcelines(kind.forward)[1] + 1}" for kind in (Pick, Summed))
    with pytest.raises(poptorch.Error) as caught:
        executor(torch.tensor([3]))
    assert f"in module 'layer' at {inner}, called from {outer}" in str(caught.value)

"""Engine options that come from the environment."""

import torch

import poptorch
from tests.frontends.poptorch.support import Function


def test_the_environment_can_make_an_overflow_nan(monkeypatch):
    def square():
        return poptorch.inferenceModel(Function(lambda x: x * x))(torch.tensor([300.0]).half())

    assert square().item() == 65504
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"debug.nanOverflowMode": "true"}')
    assert square().isnan().item()

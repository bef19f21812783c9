"""Each entry of PyTorch's `op_db` and `module_db` is right, or is refused and listed in the manual."""

import re
from fnmatch import filter as matching

import pytest
import torch

from poptorch._aten import registry
from poptorch._recording import dispatch
from tests.frontends.poptorch.databases import MODULES, OPS, compare_entry
from tests.frontends.poptorch.support import on_device
from tests.frontends.poptorch.test_ops import DRAWS
from tests.sources import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ENTRIES = [*OPS, *MODULES]
QUICK = str.split("""
amax argmin bucketize cdist cholesky_solve clamp_max cummin cumulative_trapezoid diagflat fft.rfftn flipud floor_divide
grid_sampler_2d index_copy index_fill index_put isin kthvalue linalg.cholesky_ex linalg.det linalg.matrix_norm
linalg.matrix_power linalg.vander remainder logcumsumexp logdet logical_and masked_scatter max.binary
max_pool2d_with_indices_backward median min.reduction_with_dim nanquantile narrow nn.AdaptiveAvgPool1d
nn.AdaptiveMaxPool1d nn.AvgPool3d nn.BCELoss nn.ConvTranspose1d nn.CrossEntropyLoss nn.ELU nn.GELU nn.GaussianNLLLoss
nn.GroupNorm nn.InstanceNorm2d nn.LeakyReLU nn.MSELoss nn.ReflectionPad1d nn.Softplus nn.TransformerEncoderLayer
nn.functional.celu nn.functional.embedding nn.functional.embedding_bag polygamma.polygamma_n_1 repeat_interleave
scatter_reduce.amax signbit sinc slice_scatter std_mean.unbiased stft take topk xlogy zero_
""")
"""Between them, these run every converter."""


def listed_under(heading):
    page = (ROOT / "docs/pytorch-ops.md").read_text(encoding="utf-8")
    return re.findall("`(.+?)`", page.partition(f"## {heading}\n")[2].partition("\n## ")[0])


PATTERNS = listed_under("Unsupported"), listed_under("Unsupported with some arguments")
UNSUPPORTED, PARTLY_SUPPORTED = ({name for x in patterns for name in matching(ENTRIES, x)} for patterns in PATTERNS)


def check(name, training=True):
    right, refusals = compare_entry(name, training)
    assert bool(refusals) == (name in UNSUPPORTED | PARTLY_SUPPORTED), refusals
    assert bool(right) == (name not in UNSUPPORTED), refusals


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(ENTRIES) - set(QUICK) - UNSUPPORTED - PARTLY_SUPPORTED))
def test_an_entry_gives_pytorch_s_values_and_gradients(name):
    check(name)


@pytest.mark.parametrize("name", sorted(UNSUPPORTED | PARTLY_SUPPORTED))
def test_what_the_manual_lists_is_refused(name):
    check(name)


def test_the_manual_lists_only_entries_and_leaves_most_supported():
    assert [pattern for patterns in PATTERNS for pattern in patterns if not matching(ENTRIES, pattern)] == []
    assert len(OPS.keys() - UNSUPPORTED - PARTLY_SUPPORTED) >= 560


def test_every_converter_is_run_and_is_right(monkeypatch):
    unused = set(registry.CONVERTERS.values())

    def watched(op):
        def run(*args, **kwargs):
            unused.discard(converter)
            return converter(*args, **kwargs)

        return (converter := registry.converter_for(op)) and run

    monkeypatch.setattr(dispatch, "converter_for", watched)
    for name in QUICK:
        check(name)
    on_device(lambda x: [draw(x.clone()) for draw in DRAWS.values()], torch.full((8,), 0.3))
    assert sorted(f"{x.__module__}.{x.__name__}" for x in unused) == []


@pytest.mark.parametrize(
    "name", str.split("amax clamp div.floor_rounding linalg.vector_norm maximum median nn.BCELoss")
)
def test_converters_with_a_gradient_of_their_own_are_right_in_inference(name):
    check(name, training=False)

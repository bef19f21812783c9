"""Comparing many calls with eager PyTorch, values and gradients, in one compiled model."""

import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils import _pytree as pytree

import poptorch

TOLERANCE = 2e-5
_TIES = torch.tensor([0.0, 0.0, 0.0, 1.0, 1.0, -1.0, 0.5, 2.0, 3.0, -3.0, 6.0])
"""Few values, so that many are equal. They include the corners of relu6, hardswish, hardtanh and the shrinks."""
_ON_DEVICE = {torch.int64: torch.int32, torch.float64: torch.float32}


@dataclass
class Sample:
    """`function(*leaves)` is one call. Tensors that require a gradient are differentiated."""

    function: Callable
    leaves: list
    label: str
    differentiated: Container[int] = range(1000)
    """The results that enter the loss."""

    def with_floats(self, change, label):
        """Return the same call on other numbers."""
        leaves = [change(x.detach()).to(x.dtype).requires_grad_() if _is_varied(x) else x for x in self.leaves]
        return replace(self, leaves=leaves, label=f"{label} {self.label}")


def sample_of(function, *args, **kwargs):
    leaves, tree = pytree.tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))

    def call(*given):
        args, kwargs = pytree.tree_unflatten(given, tree)
        return function(*args, **kwargs)

    shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
    return Sample(call, leaves, str(shown))


def spread(items, count):
    """Return at most `count` items. They are drawn, because a fixed stride would follow the generator's loops."""
    items = list(itertools.islice(items, 300))
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
    return [items[index] for index in sorted(order[:count])]


def with_hard_inputs(samples, ties=True, saturated=True):
    """Add the largest samples again: with many ties and zeros, with only zeros, and with numbers up to 120."""
    largest = [sample for sample in samples if any(map(_is_varied, sample.leaves))]
    largest.sort(key=lambda sample: -min(sum(x.numel() for x in sample.leaves if _is_varied(x)), 50))
    hard = []
    if ties:
        hard += [x.with_floats(lambda x: _TIES[torch.randint(len(_TIES), x.shape)], "tied") for x in largest[:2]]
        hard += [x.with_floats(torch.zeros_like, "zero") for x in largest[:1]]
    if saturated:
        hard += [x.with_floats(_enlarged, "large") for x in largest[:1]]
    return [*samples, *hard]


def compare(samples, tolerance=TOLERANCE, values=True, training=True):
    """Assert that each sample gives PyTorch's results or is refused. Return how many were right, and the refusals."""
    expected = list(filter(None, map(_in_pytorch, samples)))
    assert expected, "PyTorch itself runs none of the samples."
    expected = [x for x in expected if x.reaches_device] or expected
    try:
        _assert_right(expected, tolerance, values, training)
        return len(expected), []
    except poptorch.Error:
        refusals = []
    for one in expected:
        try:
            _assert_right([one], tolerance, values, training)
        except poptorch.Error as error:
            refusals.append(f"{one.sample.label}: {error}")
    return len(expected) - len(refusals), refusals


def assert_like_pytorch(function, *args):
    """Compare one call's values, and its gradients for the arguments that require them."""
    sample = sample_of(function, *args)
    assert compare([sample]) == (1, [])
    assert _in_pytorch(sample).sample.differentiated or not any(map(_is_varied, args)), "PyTorch gave no gradient."


class _Calls(nn.Module):
    """The samples' calls. `shift` is 0 and is taken off the inputs, so a step of SGD leaves their gradient in it."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples
        self.sizes = [x.numel() for sample in samples for x in sample.leaves if _is_varied(x)]
        self.shift = nn.Parameter(torch.zeros(sum(self.sizes) + 1))

    def inputs(self):
        return [x.detach().clone() for sample in self.samples for x in sample.leaves if _is_input(x)]

    def forward(self, *inputs):
        loss, *shifts = self.shift.split([1, *self.sizes])
        inputs, shifts, loss, results = iter(inputs), iter(shifts), loss.sum(), []

        def given(leaf):
            if not _is_input(leaf):
                return leaf.detach().clone() if torch.is_tensor(leaf) else leaf
            return next(inputs) - next(shifts).view(leaf.shape).to(leaf.dtype) if _is_varied(leaf) else next(inputs)

        for sample in self.samples:
            outputs = pytree.tree_leaves(sample.function(*map(given, sample.leaves)))
            outputs = [torch.as_tensor(y) for y in outputs if y is not None]
            results.append([torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs])
            for index, y in enumerate(results[-1]):
                if y.is_floating_point() and index in sample.differentiated:
                    loss = loss + (y * (torch.arange(y.numel()) * 0.618 % 1 + 0.5).view(y.shape)).sum()
        return results, poptorch.identity_loss(loss, "none")

    def gradients(self, flat):
        parts = iter(flat.detach().split([1, *self.sizes])[1:])
        return [[next(parts) for x in sample.leaves if _is_varied(x)] for sample in self.samples]


@dataclass
class _Expected:
    sample: Sample
    values: list
    gradients: list
    is_random: bool

    @property
    def reaches_device(self):
        return any(map(_is_input, self.sample.leaves)) and any(map(_is_input, self.values))


def _in_pytorch(sample):
    """Return what PyTorch gives, or None if it refuses the call."""
    model, state = _Calls([sample]), torch.get_rng_state()
    try:
        (values,), loss = model(*model.inputs())
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return None
    try:
        loss.backward()
    except RuntimeError:  # PyTorch has no gradient here, so only the values are compared.
        return _in_pytorch(replace(sample, differentiated=()))
    sample = replace(
        sample, differentiated=[i for i, y in enumerate(values) if y.requires_grad and i in sample.differentiated]
    )
    is_random = not torch.equal(state, torch.get_rng_state())
    return _Expected(sample, [y.detach() for y in values], model.gradients(-model.shift.grad)[0], is_random)


def _assert_right(expected, tolerance, values, training):
    model, options = _Calls([x.sample for x in expected]), poptorch.Options().useIpuModel(True)
    if training:
        executor = poptorch.trainingModel(model, options, torch.optim.SGD([model.shift], lr=1.0))
    else:
        executor = poptorch.inferenceModel(model, options)
    results, _ = executor(*model.inputs())
    gradients = model.gradients(model.shift.clone())
    executor.destroy()
    for want, got, got_gradients in zip(expected, results, gradients, strict=True):
        label = want.sample.label
        types = [(y.shape, _ON_DEVICE.get(y.dtype, y.dtype)) for y in want.values]
        assert [(y.shape, y.dtype) for y in got] == types, label
        if want.is_random or not values:
            continue
        for index, (actual, wanted) in enumerate(zip(got, want.values)):
            _assert_close(actual, wanted, tolerance, f"Result {index} of {label}")
        for index, (actual, wanted) in enumerate(zip(got_gradients, want.gradients) if training else ()):
            # A gradient means something only where it, and the result that it comes from, are finite.
            finite = torch.cat([y.isfinite().flatten() for y in want.values])
            matters = wanted.isfinite() & (finite if len(finite) == len(wanted) else finite.all())
            _assert_close(actual[matters], wanted[matters], 5 * tolerance, f"Gradient {index} of {label}")


def _assert_close(actual, wanted, tolerance, label):
    """An element may be off by a share of itself, or of a typical element, since sums cancel."""
    if wanted.dtype in (torch.float16, torch.bfloat16):
        tolerance = torch.finfo(wanted.dtype).eps
    elif not wanted.is_floating_point():
        tolerance = 0
    wanted = wanted.to(actual.dtype).double() if wanted.is_floating_point() else wanted.double()
    sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
    typical = max(sizes.median().item() if len(sizes) else 0, 0.1)
    torch.testing.assert_close(
        actual.double(), wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True, msg=lambda x: f"{label}: {x}"
    )


def _enlarged(x):
    return x * (120 / x.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-3))


def _is_input(x):
    """An executor takes no empty tensors, so those are constants."""
    return torch.is_tensor(x) and x.numel() > 0


def _is_varied(x):
    return _is_input(x) and x.requires_grad and x.is_floating_point() and x.layout == torch.strided

"""What real programs do in `forward` gives eager PyTorch's results and weights, or a refusal that names the cause."""

import copy
import gc
import random
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from random import random as bound_early

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function as Custom
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import poprep
import poptorch
from poptorch._recording.recorder import active
from tests.frontends.poptorch.support import Function, batch, on_device, replicated


class Net(nn.Module):
    """Two layers, whose `forward` is a habit's."""

    def __init__(self, habit):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.habit = nn.Linear(6, 8), nn.Linear(8, 3), habit
        habit.setup(self)

    def forward(self, x, y):
        return self.habit.forward(self, x, y)

    def logits(self, x):
        return self.b(self.a(x).tanh())


def plain(m, x, y):
    return F.cross_entropy(m.logits(x), y)


@dataclass
class Habit:
    forward: Callable = plain
    setup: Callable = lambda m: None
    loss: Callable = lambda result: result
    """What the PyTorch program calls `backward` on."""
    around: Callable = nullcontext
    replicas: int = 1
    """They share the batch that PyTorch gets whole."""
    tolerance: float = 1e-5


def hidden(function, **more):
    """The habit lies between the two layers."""
    return Habit(lambda m, x, y: F.cross_entropy(m.b(function(m, m.a(x))), y), **more)


def returning(function, loss=lambda result: result):
    """The habit makes the result from the logits, their cross entropy and a penalty."""

    def forward(m, x, y):
        logits = m.logits(x)
        return function(logits, F.cross_entropy(logits, y), m.a.weight.square().sum())

    return Habit(forward, loss=loss)


def adding(name, make):
    return lambda m: setattr(m, name, make())


def first(result):
    return result[0]


def last(result):
    return result[-1]


def added_in_place(logits, loss, penalty):
    loss += 0.1 * penalty
    return loss


def per_sample(m, x, y):
    losses = F.cross_entropy(m.logits(x), y, reduction="none")
    return losses, (losses * (1 - (-losses).exp()) ** 2).mean()


def metric_under_no_grad(m, x, y):
    logits = m.logits(x)
    with torch.no_grad():
        metric = F.cross_entropy(logits, y)
    return metric, (logits - x[:, :3]).square().mean()


LOSSES = {
    "a penalty is added": returning(lambda z, ce, l2: ce + 0.1 * l2),
    "a penalty is added in place": returning(added_in_place),
    "the loss is scaled": returning(lambda z, ce, l2: (z, ce / 4), last),
    "two losses are added": returning(lambda z, ce, l2: ce + F.mse_loss(z, torch.ones(8, 3))),
    "the terms are returned too": returning(lambda z, ce, l2: (ce, l2, ce + 0.1 * l2), last),
    "the perplexity is returned too": returning(lambda z, ce, l2: (ce, ce.exp()), first),
    "a statistic is returned too": returning(lambda z, ce, l2: (ce, z.abs().mean()), first),
    "a loss by hand and a metric": returning(
        lambda z, ce, l2: (z.square().mean(), F.l1_loss(z.detach(), -z.data)), first
    ),
    "a metric under no_grad": Habit(metric_under_no_grad, loss=last),
    "the key 'loss'": returning(lambda z, ce, l2: {"other": ce, "loss": z.var()}, lambda result: result["loss"]),
    "a focal loss from per-sample ones": Habit(per_sample, loss=last),
    "identity_loss overrides": returning(lambda z, ce, l2: (ce + l2, poptorch.identity_loss(z**2, "mean")), last),
    "a marked loss is added to PyTorch's": returning(lambda z, ce, l2: ce + poptorch.identity_loss(l2 / 9, "none")),
    "marked losses are added": returning(
        lambda z, ce, l2: poptorch.identity_loss(ce, "none") + 0.1 * poptorch.identity_loss(l2, "none")
    ),
}


class Reverse(Custom):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, dy):
        return dy.neg() * context.scale, None


reverse = Reverse.apply


class Sign(Custom):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, dy):
        dx = dy.clone()
        dx[context.saved_tensors[0].abs() > 0.5] = 0
        return dx


class Product(Custom):
    """A linear layer, with gradients that are deliberately not its own."""

    @staticmethod
    def forward(x, weight, bias=None):
        return F.linear(x, weight, bias)

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs[:2], output)

    @staticmethod
    def backward(context, dy):
        (x, weight, y), needs = context.saved_tensors, context.needs_input_grad
        return dy @ weight.sign() if needs[0] else None, (dy * y).T @ x if needs[1] else None, dy if needs[2] else None


class Halves(Custom):
    @staticmethod
    def forward(context, x):
        order = x.argsort(1)
        context.mark_non_differentiable(order)
        return x.relu(), "text", order, (-x).relu()

    @staticmethod
    def backward(context, positive, text, order, negative):
        return 2 * positive + 3 * negative


class DoubleInPlace(Custom):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, dy):
        return dy * 5


class FusedCrossEntropy(Custom):
    """Its `backward` overwrites what it has saved, as Megatron's does."""

    @staticmethod
    def forward(context, logits, labels):
        context.save_for_backward(logits.softmax(1), labels)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(context, dy):
        softmax, labels = context.saved_tensors
        softmax[torch.arange(len(labels)), labels] -= 1
        return softmax.mul_(dy), None


class Either(Custom):
    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x * 1, x * 2

    @staticmethod
    def backward(context, one, two):
        return one if two is None else two


class Blocked(Custom):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, dy: None)


class WithoutBackward(Custom):
    forward = staticmethod(lambda context, x: x.round())


def hooked(h, *hooks):
    for hook in hooks:
        h.register_hook(hook)
    return h


def clip(gradient):
    return gradient.clamp(-0.01, 0.01)


def hook_after_use(m, h):
    result = h.tanh() + h[:, :1]
    h.register_hook(clip)
    return result + h


def hook_reads_a_later_value(m, h):
    h.register_hook(lambda gradient: gradient * result.abs())
    result = h.tanh()
    return result


def removed_hook(m, h):
    h.register_hook(lambda gradient: -gradient).remove()
    return h


def hook_if_needed(m, h):
    h = m.lstm(h)[0]
    return hooked(h, lambda gradient: -gradient) if h.requires_grad else h


def hook_with_both_gradients(m):
    m.b.register_full_backward_hook(lambda module, dxs, dys: (dxs[0] * dys[0].abs().sum(),))


def guided_backpropagation(m):
    m.relu = nn.ReLU()
    m.relu.register_full_backward_hook(lambda module, dxs, dys: (dxs[0].clamp(min=0),))


def tied_with_a_hook(m):
    m.c = nn.Linear(6, 8)
    m.c.weight = m.a.weight
    m.a.weight.register_hook(clip)


GRADIENTS = {
    "gradient reversal": hidden(lambda m, h: reverse(h, 0.5)),
    "gradient reversal on replicas": hidden(lambda m, h: reverse(h.tanh(), 0.5) + h, replicas=4),
    "a straight-through sign": hidden(lambda m, h: Sign.apply(h) + Sign.apply(h - 0.3)),
    "setup_context": Habit(
        lambda m, x, y: F.cross_entropy(Product.apply(Product.apply(x, m.a.weight), m.b.weight, m.b.bias), y)
    ),
    "several outputs": hidden(lambda m, h: (parts := Halves.apply(h))[0] + parts[3].gather(1, parts[2])),
    "an unused output": hidden(lambda m, h: Halves.apply(h)[3]),
    "gradients that are not materialised": hidden(lambda m, h: Either.apply(h)[0]),
    "mark_dirty": hidden(lambda m, h: (DoubleInPlace.apply(h), h)[1]),
    "a fused loss": Habit(lambda m, x, y: FusedCrossEntropy.apply(m.logits(x), y)),
    "a backward that returns None": hidden(lambda m, h: Blocked.apply(h) + h),
    "a Function off the loss's path": hidden(lambda m, h: h + WithoutBackward.apply(h).detach()),
    "a Function under no_grad": hidden(lambda m, h: h * torch.no_grad()(reverse)(h, 1)),
    "hooks run in their order": hidden(lambda m, h: hooked(h, clip, lambda gradient: gradient * 9).tanh()),
    "a hook sees earlier uses": hidden(hook_after_use),
    "a hook reads a later value": hidden(hook_reads_a_later_value),
    "a hook on a clone": hidden(lambda m, h: hooked(h.clone(), torch.neg) + h.sin()),
    "a hook on a view": hidden(lambda m, h: hooked(h.view(8, 8), torch.neg) + h.sin()),
    "a hook before a write": hidden(lambda m, h: hooked(h, clip).mul_(4).relu_()),
    "a hook on the loss": returning(lambda z, ce, l2: hooked(ce, lambda gradient: gradient * 3)),
    "a removed hook": hidden(removed_hook),
    "a hook if a gradient is required": hidden(hook_if_needed, setup=adding("lstm", lambda: nn.LSTM(8, 8))),
    "parameters' hooks clip": Habit(setup=lambda m: [p.register_hook(clip) for p in m.parameters()]),
    "a parameter's hook masks": Habit(setup=lambda m: m.a.weight.register_hook(torch.eye(8, 6).mul), replicas=2),
    "a hook writes to the gradient": Habit(
        setup=lambda m: m.b.bias.register_hook(lambda g: g[:2].zero_().ndim and None)
    ),
    "a tied parameter's hook": Habit(lambda m, x, y: F.cross_entropy(m.b(m.a(x) * m.c(x)), y), tied_with_a_hook),
    "a module's hook": Habit(setup=hook_with_both_gradients),
    "a module's pre-hook": Habit(setup=lambda m: m.b.register_full_backward_pre_hook(lambda _, dys: (clip(dys[0]),))),
    "a module that runs twice": hidden(lambda m, h: m.relu(m.relu(h) - 0.2), setup=guided_backpropagation),
}


def partly_without_gradient(h):
    with torch.no_grad():
        scale = h.abs()
    return Sign.apply(h) + h * scale


def gradient_inside_no_grad(m, h):
    with torch.no_grad():
        with torch.enable_grad():
            inner = h.sin()
        outer = h.cos()
    return inner * outer


def clamps_its_weight(m, h):
    m.b.weight.data.clamp_(-0.2, 0.2)
    return h


def autocast_inside(m, x, y):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        logits = m.logits(x)
        return logits, F.cross_entropy(logits, y)


def autocast_switched_off(m, x, y):
    h = m.a(x)
    with torch.autocast(x.device.type, enabled=False):
        logits = m.b(h.float())
    return h, logits, F.cross_entropy(logits, y)


def synced(**settings):
    return adding("norm", lambda: nn.SyncBatchNorm(2, **settings))


def with_causal_mask(m, h):
    return m.transformer(h, h, tgt_mask=nn.Transformer.generate_square_subsequent_mask(8) + 0 * h.detach())


def layer_drop(m, h):
    if random.uniform(0, 1) < 0.0 or np.random.rand() >= 1 or torch.rand([]) < 0.0:
        return h
    return h.tanh()


def after_a_fixed_seed(m, h):
    np.random.seed(3)
    (seeded_late := random.Random()).seed(4)
    h = h * random.Random(5).random() * seeded_late.random()
    return h * torch.tensor(np.random.rand(8) + np.random.default_rng(0).random(8)).float()


def with_a_fixed_generator(m, h):
    generator = torch.Generator().manual_seed(3)
    order = torch.randperm(8, generator=generator)
    return h[:, order] * torch.randn_like(h[0], generator=generator) + torch.empty(8).normal_(generator=generator)


def with_a_reseeded_generator(m, h):
    return h * torch.rand(8, generator=m.generator.manual_seed(5))


def variational(m, h):
    posterior = torch.distributions.Normal(h, h.exp())
    return torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))


MODES = {
    "a generator with a fixed seed": hidden(with_a_fixed_generator),
    "a generator that is seeded again": hidden(with_a_reseeded_generator, setup=adding("generator", torch.Generator)),
    "a reentrant checkpoint": hidden(lambda m, h: checkpoint(partly_without_gradient, h, use_reentrant=True)),
    "a checkpoint": hidden(lambda m, h: checkpoint(partly_without_gradient, h, use_reentrant=False)),
    "a checkpoint of the first layer": Habit(
        lambda m, x, y: F.cross_entropy(m.b(checkpoint(m.a, x, use_reentrant=False)), y)
    ),
    "a reentrant checkpoint of the first layer": Habit(
        lambda m, x, y: F.cross_entropy(m.b(checkpoint(m.a, x, use_reentrant=True)), y)
    ),
    "checkpoint_sequential": Habit(
        lambda m, x, y: F.cross_entropy(checkpoint_sequential([m.a, nn.Tanh(), m.b], 2, x, use_reentrant=False), y)
    ),
    "enable_grad inside no_grad": hidden(gradient_inside_no_grad),
    "inference_mode": hidden(lambda m, h: h + torch.inference_mode()(torch.cos)(h).clone()),
    "a deep copy": hidden(lambda m, h: h * copy.deepcopy(h.detach())),
    "a write through data": hidden(clamps_its_weight),
    "autocast on the input's device": Habit(autocast_inside, loss=last, tolerance=1e-2),
    "autocast around the call": Habit(
        autocast_switched_off, loss=last, around=lambda: torch.autocast("cpu"), tolerance=1e-2
    ),
    "SyncBatchNorm": hidden(lambda m, h: m.norm(h.view(-1, 2, 4)).flatten(1), setup=synced(), replicas=4),
    "SyncBatchNorm without momentum or weights": hidden(
        lambda m, h: m.norm(h.view(-1, 2)).view(-1, 8), setup=synced(momentum=None, affine=False), replicas=8
    ),
    "vmap": hidden(lambda m, h: torch.vmap(lambda row: row * row.softmax(0))(h)),
    "functional_call": Habit(
        lambda m, x, y: F.cross_entropy(m.b(torch.func.functional_call(m.a, {"weight": m.a.weight * 2}, x)), y)
    ),
    "a Transformer's mask": hidden(
        with_causal_mask, setup=adding("transformer", lambda: nn.Transformer(8, 2, 1, 1, 8, 0, batch_first=True))
    ),
    "LayerDrop that never drops": hidden(layer_drop),
    "draws after a fixed seed": hidden(after_a_fixed_seed),
    "distributions": hidden(variational),
    "weight_norm": Habit(setup=lambda m: nn.utils.parametrizations.weight_norm(m.a)),
    "a scripted layer": hidden(lambda m, h: m.c(h), setup=adding("c", lambda: torch.jit.script(nn.Linear(8, 8)))),
    "a forward hook": Habit(setup=lambda m: m.a.register_forward_hook(lambda module, args, h: h * 2)),
    "a vector times a matrix": hidden(lambda m, h: h + h[0] @ m.b.weight.T @ m.b.weight + torch.arange(8.0)),
}
HABITS = LOSSES | GRADIENTS | MODES


def assert_steps_like_pytorch(habit, options, model=None):
    model, reference, inputs = model or Net(habit), Net(habit), batch()
    executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.2))
    optimizer, tolerances = torch.optim.SGD(reference.parameters(), lr=0.2), {"rtol": 1e-4, "atol": habit.tolerance}
    for _ in range(2):
        with habit.around():
            actual, expected = executor(*inputs), reference(*inputs)
        optimizer.zero_grad()
        habit.loss(expected).backward()
        optimizer.step()
        if options.Training.gradient_accumulation == 1:
            torch.testing.assert_close(actual.mean() if habit.replicas > 1 else actual, expected, **tolerances)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerances)
    assert not torch.allclose(model.b.weight, Net(habit).b.weight, atol=1e-3)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gives_pytorch_s_results_and_weights(name):
    assert_steps_like_pytorch(HABITS[name], replicated(HABITS[name].replicas))


def test_custom_gradients_and_checkpoints_cross_the_stages_of_a_pipeline():
    def forward(m, x, y):
        with poptorch.Block(ipu_id=0):
            h = hooked(checkpoint(m.a, x, use_reentrant=False), lambda gradient: gradient * logits[:, :1])
            h = Sign.apply(h) + h
        with poptorch.Block(ipu_id=1):
            logits = Product.apply(h, m.b.weight, m.b.bias)
            return F.cross_entropy(logits, y)

    habit = Habit(forward, lambda m: m.b.weight.register_hook(torch.neg))
    assert_steps_like_pytorch(habit, replicated(accumulation=4))


def test_a_loss_that_is_not_returned_is_minimised():
    model = Function(lambda w: (w * 2, F.mse_loss(w, torch.zeros(2)).detach()), torch.ones(2))
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.25))()
    assert model.weights[0].tolist() == [0.75, 0.75]


def test_a_custom_backward_in_a_checkpoint_sees_the_dropout_of_the_forward_pass():
    def function(w):
        return checkpoint(lambda w: Product.apply(F.dropout(torch.ones(1, 64)), w), w, use_reentrant=False).sum()

    model = Function(function, torch.ones(1, 64))
    kept = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))()
    assert (1 - model.weights[0]).sum() == kept**2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_save_memory_in_the_report(reentrant):
    def peak(run):
        def function(w, h):
            for _ in range(6):
                h = run(lambda h: (((h @ w).tanh() @ w).tanh() @ w).tanh(), h)
            return h.sum()

        executor = poptorch.trainingModel(Function(function, torch.ones(8, 8), torch.ones(512, 8)))
        executor.compile()
        return poprep.report(executor).peak_bytes[0]

    assert peak(lambda f, h: checkpoint(f, h, use_reentrant=reentrant)) < 0.7 * peak(lambda f, h: f(h))


class ReadsItsGradient(Custom):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, dy: dy / dy.norm().item())


class WrongShape(Custom):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, dy: dy[:2])


def gradient_statistics(m):
    m.register_buffer("seen", torch.zeros(3))
    m.b.bias.register_hook(lambda gradient: gradient / m.seen.add_(gradient.abs()))


def dual(m, h):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(h, h).sin()).tangent


GENERATOR = np.random.default_rng()
REFUSED = {
    "no scalar": (Habit(lambda m, x, y: m.logits(x)), "Couldn't find a loss"),
    "two losses": (returning(lambda z, ce, l2: (ce, F.l1_loss(z, -z))), "Multiple independent losses"),
    "a loss by hand before a metric": (returning(lambda z, ce, l2: (z.square().mean(), ce)), "Multiple independent"),
    "a scaled loss before the plain one": (returning(lambda z, ce, l2: (ce * 4, ce)), "Multiple independent"),
    "a detached sum": (returning(lambda z, ce, l2: (ce + l2).detach()), "returns neither with its gradient"),
    "a loss without a gradient": (Habit(lambda m, x, y: F.cross_entropy(m.logits(x).data, y)), "has no gradient"),
    "a hook that logs": (hidden(lambda m, h: hooked(h, [].append)), f"registered at {__file__}.* changes no gradient"),
    "a hook that returns its gradient": (hidden(lambda m, h: hooked(h, lambda g: g)), "changes no gradient"),
    "a parameter's hook that logs": (Habit(setup=lambda m: m.a.bias.register_hook(repr)), "a.bias.* returned"),
    "a module's hook that logs": (
        Habit(setup=lambda m: m.b.register_full_backward_hook(lambda *args: None)),
        "module 'b' changes no gradient",
    ),
    "a hook on a grad_fn": (hidden(lambda m, h: (h.grad_fn.register_hook(print), h)[1]), "Register it on the tensor"),
    "an old module hook": (Habit(setup=lambda m: m.b.register_backward_hook(print)), "register_full_backward_hook"),
    "a hook after accumulation": (
        Habit(setup=lambda m: m.a.bias.register_post_accumulate_grad_hook(print)),
        "'a.bias' has a post-accumulate",
    ),
    "a hook that sets grad": (hidden(lambda m, h: hooked(h, lambda g: setattr(m.a.bias, "grad", g[0]))), "`grad`"),
    "a hook that writes to a buffer": (Habit(setup=gradient_statistics), "'b.bias' writes to a buffer"),
    "a backward that reads values": (hidden(lambda m, h: ReadsItsGradient.apply(h)), "value in Python"),
    "a gradient of another shape": (hidden(lambda m, h: WrongShape.apply(h)), r"WrongShape.backward .* \[8, 8\]"),
    "jvp": (hidden(lambda m, h: torch.func.jvp(torch.sin, (h,), (h,))[1]), "torch.func"),
    "grad": (hidden(lambda m, h: torch.func.grad(torch.sum)(h)), "torch.func"),
    "vmap of jacrev": (hidden(lambda m, h: torch.vmap(torch.func.jacrev(torch.sum))(h)), "torch.func"),
    "functionalize": (hidden(lambda m, h: torch.func.functionalize(torch.sin)(h)), "torch.func"),
    "dual tensors": (hidden(dual), "forward-mode"),
    "a mask from NumPy": (hidden(lambda m, h: h * torch.tensor(np.random.rand(8))), f"random.rand at {__file__}"),
    "a fixed draw that needs values": (
        hidden(lambda m, h: h * torch.bernoulli(h.sigmoid(), generator=torch.Generator().manual_seed(0))),
        "a generator that `forward` seeds",
    ),
    "mixup": (hidden(lambda m, h: h.lerp(h.flip(0), np.random.beta(1, 1))), "numpy.random.beta"),
    "LayerDrop": (hidden(lambda m, h: h if random.random() < 0.1 else -h), "random.random"),
    "LayerDrop by torch.rand": (hidden(lambda m, h: h if torch.rand([]) < 0.1 else -h), "value in Python"),
    "a random scale": (hidden(lambda m, h: h * random.uniform(1, 2)), "random.uniform"),
    "a random fill": (hidden(lambda m, h: h + torch.full((), random.random())), "random.random"),
    "a function imported by name": (hidden(lambda m, h: h * bound_early()), "generator of `random`"),
    "a module's generator": (hidden(lambda m, h: h * m.rng.random(), setup=adding("rng", random.Random)), "'rng'"),
    "a global generator": (hidden(lambda m, h: h * GENERATOR.random()), "'GENERATOR'"),
    "a new generator": (hidden(lambda m, h: h * np.random.default_rng().random()), "generator that it makes"),
    "a new Random": (hidden(lambda m, h: h * random.Random().random()), f"generator that it makes at {__file__}"),
    "the system's generator": (hidden(lambda m, h: h * random.SystemRandom().randint(1, 9)), "random.SystemRandom"),
}


@pytest.mark.parametrize("is_new", [False, True])
def test_a_generator_without_a_fixed_seed_gives_each_call_new_numbers(is_new):
    kept = torch.Generator().manual_seed(1)

    def noisy(x):
        generator = torch.Generator() if is_new else kept
        if is_new:
            generator.seed()
        return x + torch.randn(8, generator=generator)

    executor = poptorch.inferenceModel(Function(noisy))
    assert not torch.equal(executor(torch.zeros(8)), executor(torch.zeros(8)))


def test_seeding_the_global_generator_in_forward_fixes_no_draw():
    def noisy(x):
        torch.manual_seed(0)
        return x + torch.randn(8)

    executor = poptorch.inferenceModel(Function(noisy), poptorch.Options().randomSeed(1))
    assert not torch.equal(executor(torch.zeros(8)), executor(torch.zeros(8)))


def pytorch_s_state():
    classes = (torch._subclasses.FakeTensor, torch.distributions.Distribution, nn.SyncBatchNorm, *Custom.__mro__)
    return (
        [dict(vars(x)) for x in (*classes, random, np.random, random.Random, random.SystemRandom)],
        (torch.is_grad_enabled(), torch.is_autocast_enabled, torch.is_autocast_cache_enabled()),
        (torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()),
        (torch._C._functorch.peek_interpreter_stack(), torch._C._is_fwd_grad_enabled()),
        torch.func.grad(torch.sin)(torch.zeros(())),
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_habit_that_cannot_be_kept_is_refused_and_leaves_pytorch_as_it_was(name):
    (habit, message), before = REFUSED[name], pytorch_s_state()
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(Net(habit)).compile(*batch())
    assert pytorch_s_state() == before


@pytest.mark.parametrize("generator", [np.random, GENERATOR], ids=["global", "own"])
def test_draws_through_a_cpu_op_are_made_at_each_call(generator):
    mask = poptorch.CPU(lambda x: x * torch.tensor(generator.random(64) < 0.5), "mask")
    executor = poptorch.inferenceModel(Function(lambda x: mask(x)))
    assert not torch.equal(executor(torch.ones(64)), executor(torch.ones(64)))


def test_an_encoder_takes_a_padding_mask_in_inference():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    actual = poptorch.inferenceModel(encoder)(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual, encoder(x, src_key_padding_mask=padding))


@pytest.mark.parametrize("device", ["cpu", "ipu"])
def test_autocast_s_cache_is_not_shared_with_eager_code(device):
    layer, (x, _) = nn.Linear(6, 2), batch()
    with torch.autocast("cpu"):
        expected = layer(x)
    with torch.autocast(device, torch.bfloat16):
        before, actual, after = layer(x), poptorch.inferenceModel(layer)(x), layer(x)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)
    assert torch.equal(before, after)


def test_other_threads_run_eager_code_during_a_recording_and_wait_to_record():
    seen, before, recorded = {}, pytorch_s_state(), threading.Event()

    def eager():
        w = torch.ones(1, requires_grad=True)
        nn.Identity()(reverse(w, 2)).backward()
        seen["eager"] = w.grad.item(), type(random.random()), np.random.rand(2).shape, torch.backends.mkldnn.enabled
        seen["checks"] = torch.distributions.Normal(0, 1)._validate_args

    def function(x):
        threads[0].start(), threads[0].join(), threads[1].start(), threads[1].join(0.1)
        assert not recorded.is_set()
        return x + 1

    second = poptorch.inferenceModel(Function(lambda x: recorded.set() or x))
    threads = threading.Thread(target=eager), threading.Thread(target=second.compile, args=[torch.ones(1)])
    assert on_device(function, torch.ones(1)) == 2
    threads[1].join()
    assert seen["eager"] == (-2, float, (2,), True) and seen["checks"] and recorded.is_set()
    assert pytorch_s_state() == before


def test_no_tensor_that_a_recording_knows_by_its_id_is_freed():
    """A later tensor could get that id, and with it the wrong value."""

    def function(x):
        y = (x * 2).unsqueeze_(0)
        assert set(active.get()._aliases) <= {id(x) for x in gc.get_objects() if issubclass(type(x), torch.Tensor)}
        return y

    assert on_device(function, torch.ones(1)).tolist() == [[2]]

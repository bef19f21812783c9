"""The entries of PyTorch's own `op_db` and `module_db`, as samples."""

from fnmatch import fnmatchcase
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db

from tests.frontends.poptorch.samples import TOLERANCE, compare, sample_of, spread, with_hard_inputs

SAMPLES_PER_OP, SAMPLES_PER_MODULE = 6, 3

_NO_TIES = (
    *("kthvalue", "msort", "topk"),  # PyTorch does not say which of equal elements it takes.
    *("*cholesky*", "*logdet", "linalg.inv*", "*solve*", "*tensorinv", "*matrix_power"),  # These need an inverse.
    *("digamma", "*polygamma*"),  # At their poles, PyTorch's rounding makes some of the derivatives finite.
    "polar",  # PyTorch's gradient needs a positive radius.
    "nn.Transformer*",  # Normalising equal values magnifies the rounding.
)
_NOT_SATURATED = (
    *("cosh", "sinh"),  # PyTorch's overflow a little before the result does.
    *("special.log_ndtr", "digamma", "*polygamma*", "*ctc_loss", "nn.CTCLoss"),  # PyTorch's results lose digits.
    "*grid_sample*",  # Far outside the image, a cubic's gradient is only rounding.
)
_TOLERANCES = {"nn.functional.layer_norm": 5e-5}


def _dtype(op):
    return next((dtype for dtype in (torch.float32, torch.int64) if dtype in op.supported_dtypes("cpu")), None)


OPS = {
    op.full_name: op
    for op in common_methods_invocations.op_db
    if _dtype(op) and not op.name.startswith("jiterator") and "triton" not in op.full_name  # Those need a GPU.
}
MODULES = {module.name: module for module in module_db}


def compare_entry(name, training=True):
    """Return how many of the entry's samples are right, and the refusals of the others."""
    torch.manual_seed(0)
    samples = _op_samples(OPS[name]) if name in OPS else _module_samples(MODULES[name])
    samples = with_hard_inputs(samples, not _matches(name, _NO_TIES), not _matches(name, _NOT_SATURATED))
    # With its seed left alone, the state of the generator shows which calls are random.
    with mock.patch.object(common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        return compare(samples, _TOLERANCES.get(name, TOLERANCE), "empty" not in name, training)


def _matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _op_samples(op):
    dtype = _dtype(op)
    inputs = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype.is_floating_point)
    count = 1 if op.name == "grid_sampler_3d" else SAMPLES_PER_OP  # Its samples are large, and grid_sample has more.
    function = _of_logits(op.op) if op.name.endswith("ctc_loss") else op.op
    return [sample_of(function, x.input, *x.args, **x.kwargs) for x in spread(inputs, count)]


def _module_samples(info):
    samples = []
    for training in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
        for x in spread((x for x in inputs if x.forward_input), SAMPLES_PER_MODULE):
            module = info.module_cls(*x.constructor_input.args, **x.constructor_input.kwargs).float().train(training)
            args, kwargs = x.forward_input.args, x.forward_input.kwargs
            if info.is_lazy:
                module(*args, **kwargs)
            state = dict(module.named_parameters()) | {name: x.detach() for name, x in module.named_buffers()}
            function = _of_logits(module) if info.name == "nn.CTCLoss" else _with_state(module)
            samples.append(sample_of(function, *args, **kwargs, **({"state": state} if state else {})))
    return samples


def _with_state(module):
    """The weights become arguments, and the buffers results too."""

    def call(*args, state=None, **kwargs):
        own = {name: x.clone() for name, x in (state or {}).items()}
        return torch.func.functional_call(module, own, args, kwargs), [own[name] for name, _ in module.named_buffers()]

    return call


def _of_logits(loss):
    """PyTorch's gradient of the CTC loss is right only behind a `log_softmax`."""
    return lambda x, *args, **kwargs: loss(x.log_softmax(-1), *args, **kwargs)

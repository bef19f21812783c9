"""Calls of torch's Python functions that mean more than the ATen ops beneath them, or that fake tensors refuse."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ipusim.ops.logic import GreaterOrEqual
from ipusim.ops.ranges import in_range
from poptorch._aten import extensions, indexing, losses, products, recurrent
from poptorch._recording.recorder import Recorder
from poptorch._recording.slicing import positions, without_dynamic_slices
from poptorch._torch_internals import is_transformed, transform_besides_vmap

Replacement = Callable[..., Any]
"""Takes the Recorder, the function that was called, and its arguments."""

_LOSSES = set(
    str.split("""
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss gaussian_nll_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    triplet_margin_with_distance_loss
    """)
)
_NEED_INT64 = _LOSSES | {"one_hot", "take", "take_along_dim", "embedding_bag"}
_BOOKKEEPING = ("torch._C", "torch._C._functorch")
"""The modules of the functions that switch grad mode and the like, which must work while an error unwinds."""
_MAY_FUSE = {"multi_head_attention_forward", "scaled_dot_product_attention", "lstm"}
_LARGEST_STORED_MASK = 1 << 22
IPU, _CPU = torch.device("ipu", 0), torch.device("cpu")
_REPLACEMENTS: dict[Any, Replacement] = {}


class FunctionCatcher(TorchFunctionMode):
    """While it is active, losses are noted, the device "ipu" exists, and some functions are replaced."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func == Tensor.device.__get__:
            return IPU if is_model_asking() else _CPU
        if name == "_make_dual" or (transform_besides_vmap() and getattr(func, "__module__", "") not in _BOOKKEEPING):
            caller = self.recorder.describe_caller()
            raise self.recorder.error(
                f"The model uses forward-mode gradients or a transform of torch.func {caller}. "
                "Only vmap and functional_call can be recorded. Write the derivative out with PyTorch's ops."
            )
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if name == "to":
            args = tuple(map(_on_host, args))
        if name in _NEED_INT64:
            args, kwargs = tuple(map(_as_int64, args)), {key: _as_int64(x) for key, x in kwargs.items()}
        with _unfused() if name in _MAY_FUSE else nullcontext():
            if func in _REPLACEMENTS:
                result = _REPLACEMENTS[func](self.recorder, func, *args, **kwargs)
            else:
                result = (extensions.replacement_for(func) or func)(*args, **kwargs)
        if name in _LOSSES and not is_transformed(result):
            self.recorder.losses.append(self.recorder.value(result, "Loss"))
        return result


def _replaces(*functions: Any) -> Callable[[Replacement], Replacement]:
    def register(replacement: Replacement) -> Replacement:
        _REPLACEMENTS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


@contextmanager
def _unfused() -> Iterator[None]:
    """A CPU's fused kernels hide the ops that they stand for. All threads share these flags, so hold them briefly."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, None, None, None):
        yield


def is_model_asking() -> bool:
    """Tell whether the model called the caller. PyTorch's own code would look for an IPU backend."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in ("torch", "poptorch")


def _on_host(device: Any) -> Any:
    return _CPU if isinstance(device, str | torch.device) and str(device).startswith("ipu") else device


def _as_int64(x: Any) -> Any:
    return x.long() if isinstance(x, Tensor) and x.dtype == torch.int32 else x


@_replaces(Tensor.tolist, Tensor.numpy, Tensor.__array__)
def _data(recorder: Recorder, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(recorder.known(x), *args, **kwargs)


@_replaces(Tensor.__repr__, Tensor.__format__)
def _text(recorder: Recorder, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> str:
    if recorder.is_constant(x):
        return func(x, *args, **kwargs)
    return f"tensor(..., device='ipu:0', size={tuple(x.shape)}, dtype={x.dtype})"


@_replaces(Tensor.__deepcopy__)
def _deep_copy(recorder: Recorder, func: Any, x: Tensor, memo: Any) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


@_replaces(Tensor.ipu)
def _moved(recorder: Recorder, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


@_replaces(Tensor.detach_, torch.detach_)
def _detach_in_place(recorder: Recorder, func: Any, x: Tensor) -> Tensor:
    recorder.detach(x)
    return func(x)


@_replaces(Tensor.data.__set__)
def _set_data(recorder: Recorder, func: Any, x: Tensor, new: Tensor) -> None:
    if x.shape != new.shape:
        raise recorder.error(f"The model sets the data of a tensor of shape {list(x.shape)} to {list(new.shape)}.")
    x.detach().copy_(new.detach())


@_replaces(Tensor.register_hook)
def _register_hook(recorder: Recorder, func: Any, x: Tensor, hook: Any) -> Any:
    if not (recorder.training and x.requires_grad):
        return func(torch.zeros((), requires_grad=x.requires_grad or not recorder.training), hook)
    return recorder.gradients.add_hook(x, hook, f"The hook that is registered {recorder.describe_caller()}")


@_replaces(Tensor.grad_fn.__get__)
def _grad_fn(recorder: Recorder, func: Any, x: Tensor) -> Any:
    if (node := func(x)) is not None and not isinstance(node, torch.autograd.function.FunctionCtx):
        recorder.gradients.seen_nodes.setdefault(node, recorder.describe_caller())
    return node


@_replaces(Tensor.grad.__set__, Tensor.register_post_accumulate_grad_hook)
def _use_grad(recorder: Recorder, func: Any, x: Tensor, new: Any) -> None:
    if new is not None:
        raise recorder.error(
            "The model works on a tensor's `grad`, but the device keeps the gradients. To change one, return the new "
            "gradient from `backward` or from a hook of register_hook."
        )


@_replaces(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def _backward(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> None:
    raise recorder.error(
        "`forward` cannot compute gradients. A trainingModel differentiates its loss; read gradients with anchorTensor."
    )


@_replaces(Tensor.__getitem__)
def _get_item(recorder: Recorder, func: Any, x: Tensor, key: Any) -> Tensor:
    return func(*without_dynamic_slices(recorder, x, key))


@_replaces(torch.narrow, Tensor.narrow)
def _narrow(recorder: Recorder, func: Any, input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if isinstance(start, Tensor) and not recorder.is_constant(start):
        return input.index_select(dim, positions(start, length, 1, input.shape[dim], may_end_at_0=True))
    return func(input, dim, start, length)


@_replaces(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(recorder: Recorder, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch reads a tensor of positions straight from its memory."""
    args = tuple(recorder.known(x) if isinstance(x, Tensor) else x for x in args)
    return func(input, *args, **{key: recorder.known(x) if isinstance(x, Tensor) else x for key, x in kwargs.items()})


@_replaces(torch.diagonal_scatter, Tensor.diagonal_scatter)
def _diagonal_scatter(recorder: Recorder, func: Any, input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = input.clone()
    result.diagonal(*args, **kwargs).copy_(src)
    return result


@_replaces(functional.bilinear)
def _bilinear(
    recorder: Recorder, func: Any, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    result = torch.einsum("...i,oij,...j->...o", input1, weight.to(input1.dtype), input2.to(input1.dtype))
    return result if bias is None else result + bias.to(result.dtype)


@_replaces(functional.linear)
def _linear(recorder: Recorder, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = input.dtype if input.is_floating_point() else weight.dtype
    return func(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@_replaces(functional.dropout)
def _dropout(
    recorder: Recorder, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not (training and 0 < p < 1):
        return func(input, p, training, inplace)
    dropped = torch.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


@_replaces(functional.scaled_dot_product_attention)
def _attention(
    recorder: Recorder,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in PyTorch, a query that may attend to nothing gets zeros. The mask alone tells which those are."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        causal = _causal_mask(recorder, scores.shape[-2:])
        scores = torch.where(causal, scores, -math.inf)
    attends = None
    if attn_mask is not None:
        allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
        attends = (allowed & causal if is_causal else allowed).any(-1, keepdim=True)
        if recorder.is_constant(attends) and attends.all():
            attends = None
        if attn_mask.dtype == torch.bool:
            scores = torch.where(allowed if attends is None else allowed | ~attends, scores, -math.inf)
        else:
            scores = scores + (attn_mask if attends is None else torch.where(attends, attn_mask, 0)).to(scores.dtype)
    result = _dropout(recorder, functional.dropout, scores.softmax(-1), dropout_p) @ value
    return result if attends is None else torch.where(attends, result, 0)


def _causal_mask(recorder: Recorder, shape: torch.Size) -> Tensor:
    """A long one is computed from the positions, so that it never has to be whole."""
    if shape.numel() > _LARGEST_STORED_MASK:
        queries, keys = (torch.arange(length, dtype=torch.float32) for length in shape)
        return recorder.emit("CausalMask", GreaterOrEqual(), queries[:, None], keys)
    if shape not in recorder.causal_masks:
        recorder.causal_masks[shape] = torch.ones(shape, dtype=torch.bool).tril()
    return recorder.causal_masks[shape]


@_replaces(functional.gaussian_nll_loss)
def _gaussian_loss(
    recorder: Recorder,
    func: Any,
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """PyTorch's own first checks that no variance is negative, which needs data."""
    var = torch.as_tensor(var, dtype=input.dtype)
    var = var[..., None] if var.shape == input.shape[:-1] else var
    var = var + (var.clamp(min=eps) - var).detach()
    losses = (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](losses)


@_replaces(functional.ctc_loss)
def _ctc_loss(
    recorder: Recorder,
    func: Any,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    lengths = [torch.as_tensor(x).reshape(-1) for x in (input_lengths, target_lengths)]
    if unbatched := log_probs.dim() == 2:
        log_probs, targets = log_probs[:, None], targets.reshape(1, -1)
    if targets.dim() == 1:  # One target after another. What lies beyond a target's length is not read.
        starts = lengths[1].cumsum(0) - lengths[1]
        targets = targets[(starts[:, None] + torch.arange(len(targets))).clamp(max=len(targets) - 1)]
    build = partial(losses.ctc_loss, blank=blank, reduction=reduction, zero_infinity=zero_infinity)
    result = recorder.emit("CtcLoss", build, log_probs, targets, *lengths)
    return result.reshape(()) if unbatched else result


@_replaces(torch.bincount, Tensor.bincount)
def _bincount(
    recorder: Recorder, func: Any, input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Tensor:
    if recorder.is_constant(input) and input.numel():
        minlength = max(minlength, int(input.max()) + 1)
    if minlength < 1:
        raise recorder.error(
            "Bincount `minlength` must be specified and must be a constant. On the IPU MK2 platform the minimum length "
            "is also the maximum length."
        )
    input = recorder.emit("Bincount", lambda x: in_range(x, minlength, remedy="Raise `minlength`."), input)
    return recorder.emit("Bincount", partial(indexing.bincount, length=minlength), input, weights)


@_replaces(functional.one_hot)
def _one_hot(recorder: Recorder, func: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes > 0 and not recorder.is_constant(tensor):
        tensor = recorder.emit("OneHot", lambda x: in_range(x, num_classes), tensor).to(tensor.dtype)
    return func(tensor, num_classes)


@_replaces(torch.histc, Tensor.histc)
def _histc(recorder: Recorder, func: Any, input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = input.float().flatten()
    low, high = (x.min(), x.max()) if min == max else (torch.tensor(float(min)), torch.tensor(float(max)))
    low, high = low - (low == high).float(), high + (low == high).float()
    bin = ((x - low) * bins / (high - low)).long().clamp(max=bins - 1)
    counted = torch.where((x >= low) & (x <= high), bin, bins)
    return recorder.emit("Histc", partial(indexing.bincount, length=bins), counted, None).to(input.dtype)


@_replaces(torch._grouped_mm)
def _grouped_mm(
    recorder: Recorder,
    func: Any,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if (input.dim(), mat2.dim()) == (3, 3) and bias is None:
        return (input @ mat2).to(out_dtype or input.dtype)
    if (input.dim(), mat2.dim()) != (2, 3) or offs is None or bias is not None:
        return func(input, mat2, offs, bias, out_dtype)
    return recorder.emit("GroupedMm", products.grouped_matmul, input, mat2, offs).to(out_dtype or input.dtype)


@_replaces(torch.lstm_cell, torch.gru_cell)
def _cell(
    recorder: Recorder,
    func: Any,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    """PyTorch's own writes into slices of its gates, and undoing that makes several times the ops."""
    states = [hx] if func is torch.gru_cell else list(hx)
    if (
        input.dim() != 2
        or any(x.shape != (len(input), w_hh.shape[1]) for x in states)
        or torch.is_autocast_enabled("cpu")
    ):
        return func(input, hx, w_ih, w_hh, b_ih, b_hh)
    build = partial(recurrent.cell, func.__name__)
    results = recorder.emit(func.__name__.title().replace("_", ""), build, input, w_ih, w_hh, b_ih, b_hh, *states)
    return results[0] if func is torch.gru_cell else tuple(results)


@_replaces(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def _recurrent(recorder: Recorder, func: Any, x: Tensor, *args: Any) -> Any:
    """One op for each layer and direction. PyTorch unrolls packed sequences and LSTMs with projections."""
    if isinstance(args[2], tuple | list):
        return func(x, *args)
    first, parameters, has_biases, layers, dropout, training, bidirectional, batch_first = args
    directions, per_cell = 1 + bidirectional, 4 if has_biases else 2
    if len(parameters) != layers * directions * per_cell:
        return func(x, *args)
    states = torch.stack(list(first), 1) if func is torch.lstm else first[:, None]
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x, sequences = _dropout(recorder, functional.dropout, x, dropout, training and layer > 0), []
        for cell in range(layer * directions, (layer + 1) * directions):
            build = partial(recurrent.layer, func.__name__, cell % directions == 1)
            own = parameters[cell * per_cell : (cell + 1) * per_cell]
            sequence, final = recorder.emit(func.__name__.upper(), build, x, states[cell], *own)
            sequences.append(sequence)
            finals.append(final)
        x = torch.cat(sequences, 2)
    return x.transpose(0, 1) if batch_first else x, *torch.stack(finals).unbind(1)

"""What is different about PyTorch while a model is recorded.

Some of what `forward` does reaches no mode, so a few of PyTorch's attributes are replaced for that time. Each
replacement acts only in the recording thread, and `one_at_a_time` keeps two recordings from undoing each other's.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from poptorch import _torch_internals as internals
from poptorch._recording.dispatch import Dispatcher
from poptorch._recording.functions import IPU, FunctionCatcher, is_model_asking
from poptorch._recording.host_random import HostDraws
from poptorch._recording.recorder import Recorder, active
from poptorch._recording.synced_norm import synced_batch_norm
from poptorch._torch_internals import DynamicOutputShapeException, FakeTensor, replaced
from poptorch._trees import tensors_of
from poptorch.poptorch_core import Error

_LOCK = threading.RLock()


class _DynamicShapeError(Error, DynamicOutputShapeException):
    """Upstream lets PyTorch's own exception through, so programs may catch either."""


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Wait until no other thread is recording."""
    with _LOCK:
        yield


def autocast_dtype() -> torch.dtype | None:
    """Return the type of the `torch.autocast` that is open in this thread, for a CPU or an IPU, if there is one."""
    return next((torch.get_autocast_dtype(kind) for kind in ("ipu", "cpu") if torch.is_autocast_enabled(kind)), None)


@contextmanager
def recording(recorder: Recorder, module: torch.nn.Module) -> Iterator[None]:
    """Record what the block does. One Error then lists all the unsupported ops that it has met."""
    recorder.draws = HostDraws(recorder)
    with ExitStack() as stack:
        stack.callback(active.reset, active.set(recorder))
        stack.enter_context(_following_modules(recorder, module))
        # Autocast's cache would give the recording casts that have no gradient, and eager code ones that have no data.
        stack.enter_context(torch.autocast("cpu", autocast_dtype(), bool(autocast_dtype()), cache_enabled=False))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for owner, name, replacement in _replacements():
            stack.enter_context(replaced(owner, name, replacement))
        try:
            with recorder.draws.watching(module), FunctionCatcher(recorder), Dispatcher(recorder):
                yield
        finally:
            if recorder.unsupported:
                lines = ["The model uses ops that are not supported:", *recorder.unsupported]
                kind = _DynamicShapeError if isinstance(sys.exc_info()[1], DynamicOutputShapeException) else Error
                raise kind("\n  ".join(lines) + "\nWrite them with other ops, or as a poprep.CustomOp.")


@contextmanager
def _following_modules(recorder: Recorder, module: torch.nn.Module) -> Iterator[None]:
    names = {id(part): name for name, part in module.named_modules()}

    def enter(part: torch.nn.Module, args: Any) -> None:
        if active.get() is not recorder:
            return
        recorder.modules.append(names.get(id(part), recorder.modules[-1] if recorder.modules else ""))
        if recorder.tracks_gradients and torch.nn.Module._get_backward_hooks(part)[1]:
            raise recorder.error(
                f"The module '{recorder.modules[-1]}' has a hook from register_backward_hook, whose gradients are "
                "those of whichever op PyTorch happens to run last. Use register_full_backward_hook."
            )

    def leave(part: torch.nn.Module, args: Any, result: Any) -> None:
        if active.get() is recorder:
            if names.get(id(part)) and (first := next(iter(tensors_of(result)), None)) is not None:
                recorder.name(first, names[id(part)])
            del recorder.modules[-1:]

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    functions: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.nn.SyncBatchNorm, "forward", _synced_batch_norm),
        (torch.nn.modules.module, "BackwardHook", _backward_hooks),
        (torch.autograd.function.FunctionCtx, "set_materialize_grads", _set_materialize_grads),
        (*internals.CHECKPOINT_GENERATOR, _checkpoint_generator),
        # These two look at a mask's data, and only to choose a faster kernel.
        (*internals.DETECT_CAUSAL_MASK, lambda recorder, own, mask, is_causal=None, size=None: is_causal is True),
        (torch.backends.mha, "get_fastpath_enabled", lambda recorder, own: False),
    ]
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        functions.append((torch, name, _on_cpu))
    for owner, name, function in functions:
        yield owner, name, _while_recording(getattr(owner, name), function)
    yield internals.FunctionBase, "apply", classmethod(_apply_function)
    yield torch.distributions.Distribution, "_validate_args", _ValidateArgs()
    device = FakeTensor.device  # A property in Python, which no mode sees.
    yield (
        FakeTensor,
        "device",
        property(lambda x: IPU if active.get() and is_model_asking() else device.fget(x), device.fset),
    )


def _while_recording(own: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = active.get()
        return replacement(recorder, own, *args, **kwargs) if recorder else own(*args, **kwargs)

    return call


class _ValidateArgs:
    """The default of `torch.distributions`, whose checks of arguments need data."""

    def __init__(self) -> None:
        self.default = torch.distributions.Distribution._validate_args

    def __get__(self, instance: Any, owner: Any) -> bool:
        return self.default and active.get() is None


def _on_cpu(recorder: Recorder, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """To PyTorch, the tensors that the model finds on "ipu" are on the CPU, so that device's autocast applies."""
    named = {key: "cpu" if x == "ipu" else x for key, x in kwargs.items()}
    return own(*("cpu" if x == "ipu" else x for x in args), **named)


def _synced_batch_norm(recorder: Recorder, own: Callable[..., Any], norm: Any, input: torch.Tensor) -> torch.Tensor:
    return synced_batch_norm(recorder, norm, input) if norm.training and recorder.ir.replicas > 1 else own(norm, input)


def _backward_hooks(recorder: Recorder, own: Callable[..., Any], module: torch.nn.Module, *kinds: Any) -> Any:
    name = f"A backward hook of the module '{recorder.modules[-1]}'"
    return own(module, *([recorder.gradients.checked(hook, name) for hook in hooks] for hooks in kinds))


def _set_materialize_grads(recorder: Recorder, own: Callable[..., Any], context: Any, value: bool) -> None:
    recorder.gradients.materializes[context] = value


def _apply_function(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """This lies beneath `Function.apply`, which programs often bind to a name of their own when they are imported."""
    apply, recorder = super(internals.FunctionBase, kind).apply, active.get()
    if not (recorder and recorder.tracks_gradients) or kind is internals.Computed:
        return apply(*args, **kwargs)
    if kind is internals.CheckpointFunction:
        function, _, *inputs = args
        # As in PyTorch, the reentrant form has no gradient at all unless an input has one.
        needs_gradient = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        with torch.set_grad_enabled(needs_gradient), recorder.recomputing():
            return function(*inputs)
    return recorder.gradients.apply_function(kind, apply, args, kwargs)


def _checkpoint_generator(recorder: Recorder, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    """Keep what a custom `backward` saves. To get it again PyTorch would run the function twice, with other dropout."""
    with closing(own(*args, **kwargs)) as generator:
        for _ in generator:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), recorder.recomputing():
                yield

"""Keeping a program's parameters out of memory under `poprep report -- COMMAND`.

The meta device would break programs that call `model.to("cpu")` or look at a value. So a large parameter becomes a
blank: a CPU tensor of zeros in pages that were never written, and therefore take no memory. Writes to a blank are
skipped, and a large result that is computed from one is a blank too.
"""

from __future__ import annotations

import io
import mmap
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

import safetensors.torch
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from poprep.host.weightless import FEWEST_LEFT_OUT
from poptorch._logging import warn_once
from poptorch._torch_internals import DispatchMode, returns_view, unrecorded, written_arguments
from poptorch._trees import flat_tensors, map_flat

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""Without MAP_NORESERVE, Linux refuses a mapping that is larger than the machine's memory."""
_MOST_RESERVED = 2**30

_blanks: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
"""The pages of each blank, by their address."""


def leave_parameters_out() -> None:
    """Do so for the rest of the process, which ends at its first compilation."""
    register_module_parameter_registration_hook(_make_blank)
    _KeepingBlank().__enter__()
    torch.save = torch.serialization.save = _unless(_pickles_blank, torch.save)
    # Libraries import `save_file` by name, perhaps before this runs, so replace the function beneath it.
    vars(safetensors.torch)["serialize_file"] = _unless(_points_at_blank, safetensors.serialize_file)


class _KeepingBlank(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.empty.memory_format:  # A module makes its parameter before it registers it.
            like = _on_meta(op, args, kwargs)
            if like is not None and like.nbytes > _MOST_RESERVED:
                return _unwritten(like)[0]
        elif returns_view(op) or torch.Tag.inplace_view in op.tags:
            pass
        elif written := written_arguments(op):
            if written == ((0, "self"),) and _is_blank(args[0]):
                return args[0]
        elif any(map(_is_blank, flat_tensors(args))) or _leaves_meta(op, args, kwargs):
            like = _on_meta(op, args, kwargs)
            if like is not None and like.numel() >= FEWEST_LEFT_OUT:
                return _blank(like)
        return op(*args, **kwargs)


def _leaves_meta(op: Any, args: Any, kwargs: Any) -> bool:
    """Tell whether this is what `model.to_empty(device="cpu")` does for a parameter."""
    is_parameter = op is torch.ops.aten.empty_like.default and isinstance(args[0], torch.nn.Parameter)
    return is_parameter and args[0].is_meta and str(kwargs.get("device")) == "cpu"


def _on_meta(op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Return the op's result without data, if that is one tensor on the CPU whose shape needs no values."""
    if str(kwargs.get("device") or "cpu") != "cpu" or not all(map(_is_plain, flat_tensors(args))):
        return None
    args, kwargs = map_flat((args, kwargs), lambda x: x.to("meta"))
    try:
        result = op(*args, **{key: "meta" if key == "device" else x for key, x in kwargs.items()})
    except RuntimeError:
        return None
    return result if isinstance(result, torch.Tensor) and result.is_meta else None


def _make_blank(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    is_plain = _is_plain(parameter) and parameter.is_cpu and not _is_blank(parameter)
    if is_plain and parameter.numel() >= FEWEST_LEFT_OUT:
        with unrecorded():
            parameter.data = _blank(torch.empty_like(parameter, device="meta"))


def _unwritten(like: torch.Tensor) -> tuple[torch.Tensor, mmap.mmap]:
    pages = mmap.mmap(-1, like.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride()), pages


def _blank(like: torch.Tensor) -> torch.Tensor:
    tensor, pages = _unwritten(like)
    _blanks[tensor.data_ptr()] = pages
    return tensor


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _is_blank(x: Any) -> bool:
    return _is_plain(x) and x.is_cpu and x.untyped_storage().data_ptr() in _blanks


def _unless(has_blank: Callable[[Any], bool], save: Callable[..., None]) -> Callable[..., None]:
    """A later, real run would take a file of zeros for the model's weights."""

    @wraps(save)
    def guarded(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if has_blank(obj):
            warn_once(f"'{f}' is not written, because `poprep report` has left the weights out.")
        else:
            save(obj, f, *args, **kwargs)

    return guarded


def _points_at_blank(specs: Mapping[str, Any]) -> bool:
    return any(0 <= x.data_ptr - start < len(pages) for x in specs.values() for start, pages in _blanks.items())


def _pickles_blank(obj: Any) -> bool:
    tensors = []

    class Finder(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            if not isinstance(x, torch.Tensor):
                return None
            tensors.append(x)
            return len(tensors)

    with suppress(pickle.PicklingError, AttributeError, TypeError):  # The program may save with another pickler.
        Finder(io.BytesIO()).dump(obj)
    return any(map(_is_blank, tensors))

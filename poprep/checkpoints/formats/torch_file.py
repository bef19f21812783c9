"""Files from `torch.save`: a `state_dict`, or a dict that has one beside an optimizer's, as Lightning's has."""

from __future__ import annotations

import argparse
import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.formats.shard_index import INDEX_NAME, read_index
from poprep.checkpoints.metadata import EncodedMetadata, from_inline, inline
from poprep.checkpoints.source import MappingSource, Source, tied_names
from poprep.checkpoints.torch_layout import optimizer_state_dict
from poprep.files.atomic import replacing
from poprep.files.container import damaged, stamp_of
from poprep.files.dtypes import as_tensor, import_torch
from poprep.files.formats import format_in

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
_LIGHTNING_LISTS = {"optimizer_states": "optimizer", "lr_schedulers": "scheduler"}
_EXTRA_STATE = "_extra_state"


class TorchFile(MappingSource):
    """The model's tensors. The dict's other entries are extras, and those that hold no tensors are metadata too."""

    def __init__(self, path: Path, contents: Any) -> None:
        self.stamp = stamp_of(path)
        tensors, self._rest = _split(contents, path)
        super().__init__(tensors, f"'{path}'")
        views: dict[Any, list[str]] = {}
        for name, x in tensors.items():
            views.setdefault((x.data_ptr(), x.dtype, x.shape, x.stride()) if x.numel() else name, []).append(name)
        for names in (names for names in views.values() if len(names) > 1):
            self.listed |= {name: replace(self.listed[name], tie=names[0]) for name in names}

    @cached_property
    def metadata(self) -> Any:
        """The entries such as an epoch's number, or None."""
        if "metadata" in self._rest and not any(map(_is_scalar, self._rest.values())):
            with suppress(popart_exception):
                return from_inline(inline(self._rest["metadata"]))
        plain = {}
        for key, value in self._rest.items():
            with suppress(popart_exception):  # What metadata cannot hold is among the extras.
                if not (_is_optimizer(value) or (EncodedMetadata(value).arrays and isinstance(value, Mapping))):
                    plain[key] = value
        return from_inline(inline(plain)) or None

    @cached_property
    def extras(self) -> Extras:
        """The entries such as a scheduler's state. If there is one optimizer, it is taken for the model's."""
        extras, optimizers = Extras(), [key for key, value in self._rest.items() if _is_optimizer(value)]
        for key, value in self._rest.items():
            if [key] == optimizers:
                extras.add_optimizer(key, _numbered(value))
            elif key.endswith(_EXTRA_STATE) or not (_is_scalar(value) or key == "metadata"):
                extras.add(key, [_numbered(value) if key in optimizers else value])
        return extras


def open_torch_file(path: Path) -> TorchFile:
    """Read a whole file, or those that an index names. If it were mapped, overwriting it would kill the process."""
    if not INDEX_NAME.fullmatch(path.name):
        return TorchFile(path, _load(path))
    files = dict.fromkeys(read_index(path).values())
    return TorchFile(path, {name: x for file in files for name, x in _load(file).items()})


@contextmanager
def reading(path: Path, *allowed: Any) -> Iterator[Any]:
    """Give the block `torch`, whose `weights_only` then also takes NumPy's values and `allowed`. Word its errors."""
    torch, rebuilders = import_torch(), (np.float32(0).__reduce__()[0], np.empty(0).__reduce__()[0])
    of_numpy_1 = [(x, f"numpy.core.multiarray.{x.__name__}") for x in rebuilders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    harmless = [*rebuilders, *of_numpy_1, *dtypes, np.dtype, np.ndarray, argparse.Namespace, PosixPath, *allowed]
    known = torch.serialization.get_safe_globals()  # The program's own must outlast the block.
    try:
        with torch.serialization.safe_globals([x for x in harmless if x not in known]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            yield torch
    except (popart_exception, MemoryError):
        raise
    except Exception as error:
        refusal = re.search(r"GLOBAL (\S+)|Unsupported operand|Can only .*", str(error))
        if isinstance(error, pickle.UnpicklingError) and refusal:
            raise popart_exception(
                f"'{path}' needs more than torch.load(weights_only=True) allows ({refusal[0]}), and loading it could "
                "run code. If you trust it, load it yourself, and pass or save the model's state_dict()."
            ) from None
        raise damaged(path, f"PyTorch cannot read it ({type(error).__name__}: {str(error)[:200]})") from None


def write_as_torch(path: Path, source: Source) -> list[str]:
    """Write a dict of "model", "optimizer", the other extras and "metadata". Return what it has no place for."""
    torch, extras = import_torch(), source.extras
    model: dict[str, Any] = {}
    weights = {name: x for name, x in source.listed.items() if x.role == "weight"}
    for name, others in tied_names(weights).items():
        model |= dict.fromkeys([name, *others], as_tensor(source[name]))
    contents = {"model": model} | ({"optimizer": optimizer_state_dict(source)} if extras.optimizer else {})
    lost = [
        repr(name) for name, x in source.listed.items() if x.role != "weight" and not (x.entry and extras.optimizer)
    ]
    for name, states in extras.states.items():
        if name not in contents and len(states) == 1 and _loads_safely(state := extras.decode(states[0])):
            (model if name.endswith(_EXTRA_STATE) else contents)[name] = state
        else:
            lost.append(f"the extra {name!r}")
    if (metadata := source.metadata) is not None:
        if "metadata" not in contents and _loads_safely(metadata):
            contents["metadata"] = metadata
        else:
            lost.append("the metadata")
    with replacing(path, make_folders=True) as temporary, temporary.open("wb") as stream:
        try:
            torch.save(contents, stream)
        except RuntimeError as error:  # As it reports a full disk.
            raise OSError(error.__context__ or error) from None
    return lost


def _load(path: Path) -> Any:
    """`torch.load` compares no checksums, so they are compared here. PyTorch can be told to write none."""
    with reading(path) as torch, path.open("rb") as stream:  # Given a name, PyTorch would go by its suffix.
        if format_in(path) == "zip":
            with zipfile.ZipFile(stream) as archive:
                if any(member.CRC for member in archive.infolist()) and (bad := archive.testzip()):
                    raise damaged(path, f"'{bad}' fails its checksum")
            stream.seek(0)
        return torch.load(stream, map_location="cpu", weights_only=True, mmap=False)


def _loads_safely(value: Any) -> bool:
    """Tell whether a plain `torch.load` takes the value. One that it refuses would make the whole file unreadable."""
    torch, stream = import_torch(), io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    try:
        torch.load(stream, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _split(contents: Any, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's tensors, and all else. Several models, as a GAN has, each get their key as a prefix."""
    if not isinstance(contents, Mapping):
        raise popart_exception(f"'{path}' holds a {type(contents).__name__}. Save a dict, such as a state_dict().")
    rest = {str(key): value for key, value in contents.items()}
    models = [key for key, x in rest.items() if _has_tensors(x) and not key.endswith(_EXTRA_STATE)]
    if not models and not _has_tensors(rest):
        if len(inner := [key for key, x in rest.items() if isinstance(x, Mapping)]) == 1:
            tensors, others = _split(rest.pop(inner[0]), path)
            return tensors, rest | others
        raise popart_exception(f"'{path}' is a PyTorch file, but has no state_dict. Its keys are {list(rest)}.")
    models = [key for key in _MODEL_KEYS if key in models][:1] or models
    state = {
        f"{key}.{name}" if len(models) > 1 else str(name): x for key in models for name, x in rest.pop(key).items()
    }
    if not models:
        state, rest = rest, {}
    tensors = {name: x for name, x in state.items() if isinstance(x, import_torch().Tensor)}
    for key, name in _LIGHTNING_LISTS.items():
        if isinstance(rest.get(key), list) and name not in rest:
            rest |= {f"{name}{number or ''}": x for number, x in enumerate(rest.pop(key))}
    return tensors, rest | {name: x for name, x in state.items() if name not in tensors}


def _numbered(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Number an optimizer's parameters in order. `torch.distributed.checkpoint` gives names, or numbers as text."""
    groups, state = optimizer["param_groups"], {str(key): x for key, x in optimizer.get("state", {}).items()}
    numbers = {key: n for n, key in enumerate(str(key) for group in groups for key in group["params"])}
    return {
        **optimizer,
        "state": {number: state[key] for key, number in numbers.items() if key in state},
        "param_groups": [{**group, "params": [numbers[str(key)] for key in group["params"]]} for group in groups],
    }


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(x, import_torch().Tensor) for x in value.values())


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("param_groups"), list)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | np.generic)

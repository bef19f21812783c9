"""Folders from `torch.distributed.checkpoint`. Importing this module imports PyTorch.

PyTorch's own reader and planner do the work. In two places they would unpickle whatever the folder holds: the list of
contents, and the values that are not tensors. Here both go through `weights_only`.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import struct
from pathlib import Path
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner

from poprep.checkpoints.formats.shard_index import shard_beside
from poprep.checkpoints.formats.torch_file import TorchFile, reading

_RECORDS = [x for x in vars(metadata).values() if isinstance(x, type) and x.__module__ == metadata.__name__]


def open_torch_folder(listing: Path) -> TorchFile:
    """Read a whole folder, given its file `.metadata`. Sharded tensors are joined."""
    contents: dict[str, Any] = {}
    with reading(listing, *_RECORDS, filesystem._StorageInfo):
        listed = _weights_only_unpickler.load(io.BytesIO(_as_protocol_2(listing.read_bytes())))
        for file in {place.relative_path for place in listed.storage_data.values()}:
            shard_beside(listing, Path(file))
        reader, planner = FileSystemReader(listing.parent), _Planner()
        planner.set_up_planner(contents, listed, True)
        reader.set_up_storage_reader(listed, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
    return TorchFile(listing, contents)


class _Planner(_EmptyStateDictLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        loaded = torch.load(value, map_location="cpu", weights_only=True)
        set_element(self.original_state_dict, self.mappings[read_item.dest_index.fqn], loaded)


def _as_protocol_2(pickled: bytes) -> bytes:
    """Spell a pickle in the only protocol that `weights_only` reads. This runs none of it.

    Later protocols name a class by two texts on the stack, so texts are written out in full rather than remembered.
    """
    steps = list(pickletools.genops(pickled))
    result: list[bytes | str] = []
    memo: list[str | None] = []
    for (code, argument, start), end in zip(steps, [*(step[2] for step in steps[1:]), len(pickled)]):
        value: Any = argument
        if code.name in ("SHORT_BINUNICODE", "BINUNICODE"):
            result.append(value)
        elif code.name == "MEMOIZE":
            memo.append(result[-1] if isinstance(result[-1], str) else None)
            if memo[-1] is None:
                result.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo) - 1))
        elif code.name in ("BINGET", "LONG_BINGET") and memo and (text := memo[value]) is not None:
            result.append(text)
        elif code.name == "STACK_GLOBAL":
            result[-2:] = [pickle.GLOBAL + f"{result[-2]!s}\n{result[-1]!s}\n".encode()]
        elif code.name != "FRAME":
            result.append(pickled[start:end])
    return b"".join(x if isinstance(x, bytes) else _text(x.encode()) for x in result)


def _text(encoded: bytes) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded

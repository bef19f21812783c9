"""An empty shared library, for programs that load their C++ ops by path. It needs no compiler."""

from __future__ import annotations

import struct
import sys
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.files.atomic import replacing

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01\x01"
_HEADER, _SEGMENT, _ENTRY = struct.Struct("<16sH2sIQQQ4s6H"), struct.Struct("<IIQQQQQQ"), struct.Struct("<qQ")
_SHARED_OBJECT = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE = 6
_SYMBOL_SIZE = 24


def write_empty_library(path: Path) -> None:
    """Write a library that has no symbols and no code, and make the folders above it."""
    with open(sys.executable, "rb") as python:
        own = python.read(_HEADER.size)
    if not own.startswith(_ELF_64_LITTLE_ENDIAN):
        raise popart_exception(
            f"An empty library can be written only on 64-bit Linux. Make '{path}' with a C compiler instead: "
            "cc -shared -x c /dev/null -o PATH"
        )
    _, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(own)
    with replacing(path, make_folders=True) as temporary:
        temporary.write_bytes(_elf_file(machine, flags))


def _elf_file(machine: bytes, flags: bytes) -> bytes:
    """The header, three segments, the dynamic section, and the smallest tables of hashes, symbols and strings."""
    dynamic = _HEADER.size + 3 * _SEGMENT.size
    hashes = dynamic + 6 * _ENTRY.size
    hash_table = struct.pack("<4I", 1, 1, 0, 0)  # One bucket and one chain, both empty.
    symbols = hashes + len(hash_table)
    strings = symbols + _SYMBOL_SIZE
    size = strings + 1
    identity, sizes = _ELF_64_LITTLE_ENDIAN, (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    header = _HEADER.pack(identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, flags, *sizes)
    segments = [
        _SEGMENT.pack(kind, _READ_WRITE, start, start, start, length, length, alignment)
        for kind, start, length, alignment in [
            (_PT_LOAD, 0, size, 1 << 16),
            (_PT_DYNAMIC, dynamic, hashes - dynamic, 8),
            (_PT_GNU_STACK, 0, 0, 16),  # Without it the loader would have to make the stack executable.
        ]
    ]
    entries = {_DT_HASH: hashes, _DT_STRTAB: strings, _DT_SYMTAB: symbols, _DT_STRSZ: 1, _DT_SYMENT: _SYMBOL_SIZE}
    section = [_ENTRY.pack(*entry) for entry in (*entries.items(), (_DT_NULL, 0))]
    return b"".join([header, *segments, *section, hash_table, bytes(_SYMBOL_SIZE + 1)])

"""Protobuf's wire format, as far as is needed to move a model's weights without protobuf copying them.

A message is a run of fields. Each has a key, then a number or a length and that many bytes. Protobuf copies all that
it parses, frees none of it while the message lives, and stops at 2 GB.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

Piece = bytes | memoryview

_NUMBER, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    """One field of a serialised message."""

    number: int
    whole: memoryview
    """The field's bytes, including its key."""
    content: memoryview | None
    """A nested message, a string or packed numbers. None for a single number."""


def fields(message: memoryview) -> Iterator[Field]:
    """Split a serialised message without copying it. Raises DecodeError if it is cut short or is not a message."""
    end = 0
    while (start := end) < len(message):
        key, end = _read_number(message, start)
        kind, content = key & 7, None
        if kind == _NUMBER:
            _, end = _read_number(message, end)
        elif kind == _SIZED:
            size, first = _read_number(message, end)
            content, end = message[first : first + size], first + size
        elif kind in _FIXED_SIZES:
            end += _FIXED_SIZES[kind]
        if end > len(message) or kind not in (_NUMBER, _SIZED, *_FIXED_SIZES):
            raise DecodeError
        yield Field(key >> 3, message[start:end], content)


def header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of content in field `number`."""
    return _encoded(number << 3 | _SIZED) + _encoded(size)


def framed(number: int, content: Sequence[Piece]) -> list[Piece]:
    """The pieces of field `number` with this content."""
    return [header(number, sum(map(len, content))), *content]


def _read_number(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)

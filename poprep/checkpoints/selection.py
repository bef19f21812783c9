"""Choosing a source's tensors and naming them: the arguments `rename` and `only`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from ipusim.state import Role
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.source import Listed, Source
from poprep.compiler.reserved import STATE_NAME
from poprep.files.dtypes import cast, is_floating

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Only = str | Iterable[str] | None

_MODEL_ROLES = ("weight", "other_state")


def weight_of(name: str, role: Role) -> str | None:
    """Return the weight whose optimizer state a tensor is, if it is any."""
    state = STATE_NAME.fullmatch(name) if role == "optimizer_state" else None
    return state["weight"] if state else None


def matches(pattern: str, name: str, role: Role) -> bool:
    """Tell whether `pattern`, a name or one with shell wildcards, covers a tensor or the weight whose state it is."""
    return any(x is not None and (x == pattern or fnmatchcase(x, pattern)) for x in (name, weight_of(name, role)))


class Choice:
    """The argument `only`. Call it with a tensor's name and role to learn whether that is included."""

    def __init__(self, only: Only) -> None:
        only = "*" if only is None else only
        self.patterns = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"only is 'weights', or patterns of names such as ['encoder.*'], not {only!r}.")

    def __call__(self, name: str, role: Role) -> bool:
        return any(role == "weight" if x == "weights" else matches(x, name, role) for x in self.patterns)


def selected(source: Source, rename: Rename, is_chosen: Choice) -> dict[str, str]:
    """Map the new name of each chosen tensor to its name in `source`. Optimizer state follows its weight."""
    if callable(rename):
        rename = {name: rename(name) for name, listed in source.listed.items() if listed.role in _MODEL_ROLES}
    elif not isinstance(rename := {} if rename is None else rename, Mapping):
        raise TypeError(f"rename is a dict from the file's names to the session's, or a function, not {rename!r}.")
    if wrong := [old for old, new in rename.items() if not (isinstance(old, str) and isinstance(new, str | None))]:
        raise TypeError(f"rename gives {rename[wrong[0]]!r} for {wrong[0]!r}. Give a name, or None to drop it.")
    rename = _expanded(source, rename)
    renamed = {name: _new_name(name, listed.role, rename) for name, listed in source.listed.items()}
    kept = {name: new for name, new in renamed.items() if new is not None and is_chosen(new, source.listed[name].role)}
    if source and not kept:
        raise popart_exception(
            f"`rename` and `only` leave none of the {len(source)} tensors of {source.label}. `only` takes 'weights', "
            f"or patterns of the new names. The first tensor there is {next(iter(source))!r}."
        )
    for pattern in is_chosen.patterns if source else ():
        if not any(Choice(pattern)(new, source.listed[name].role) for name, new in kept.items()):
            raise popart_exception(
                f"`only` has {pattern!r}, which matches no tensor of {source.label}. `poprep inspect` lists the names."
            )
    if clashes := [new for new, count in Counter(kept.values()).items() if count > 1]:
        raise popart_exception(
            f"rename gives several tensors of {source.label} the name {clashes[0]!r}: "
            f"{[name for name, new in kept.items() if new == clashes[0]]}. Rename all but one to None to drop them."
        )
    return {new: name for name, new in kept.items()}


class Selection(Source):
    """Some tensors of another source, as `selected` names them, with floating-point ones cast to `dtype`."""

    def __init__(
        self,
        source: Source,
        names: Mapping[str, str],
        is_part: bool = False,
        dtype: np.dtype | None = None,
        progress: Callable[[int], object] = int,
    ) -> None:
        """`is_part` says that `only` chose them. `progress` is told the size of each tensor that has been read."""
        self._progress, self._is_part = progress, is_part
        self.only, self.has_whole_model = source.only, source.has_whole_model
        self._source, self._names, self.label, self.replicas = source, names, source.label, source.replicas
        self.listed = {new: _with_dtype(source.listed[old], dtype) for new, old in names.items()}

    @property
    def metadata(self) -> Any:
        """The other source's."""
        return self._source.metadata

    @property
    def extras(self) -> Extras:
        """The other source's. A part has none, but for the settings of an optimizer whose state it has."""
        if not self._is_part:
            return self._source.extras
        return self._source.extras.only_optimizer() if any(x.entry for x in self.listed.values()) else Extras()

    def read(self, name: str) -> np.ndarray:
        """Return a tensor by its new name."""
        array = cast(self._source[self._names[name]], self.listed[name].stored.dtype, name)
        self._progress(self._source.listed[self._names[name]].stored.nbytes)
        return array

    def per_replica(self, name: str) -> np.ndarray | None:
        """Return every replica's value, or None if the members of each group were equal."""
        rows = self._source.per_replica(self._names[name])
        return None if rows is None else cast(rows, self.listed[name].stored.dtype, name)


def _expanded(source: Source, rename: Mapping[str, str | None]) -> dict[str, str | None]:
    """Apply the first rule that fits each name. Wildcards leave optimizer state out, as that follows its weight."""
    result: dict[str, str | None] = {}
    weights = [name for name, listed in source.listed.items() if listed.role in _MODEL_ROLES]
    for old, new in rename.items():
        if old in source:
            result.setdefault(old, new)
            continue
        if new is not None and new.count("*") != old.count("*"):
            raise popart_exception(f"rename needs as many * in the new name as in the old, not {old!r} and {new!r}.")
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        if not (found := list(filter(None, map(pattern.fullmatch, weights)))):
            raise popart_exception(
                f"rename has {old!r}, but no tensor of {source.label} is called {old!r}. It maps the old names to the "
                "new ones; `poprep inspect` lists a file's names."
            )
        for match in found:
            result.setdefault(match[0], new and "".join(a + b for a, b in zip(new.split("*"), [*match.groups(), ""])))
    return result


def _new_name(name: str, role: Role, rename: Mapping[str, str | None]) -> str | None:
    if name in rename:
        return rename[name]
    if (weight := weight_of(name, role)) is None or weight not in rename:
        return name
    return None if (new := rename[weight]) is None else name.removesuffix(weight) + new


def _with_dtype(listed: Listed, dtype: np.dtype | None) -> Listed:
    """Step counts and loss scales keep their type: float16 cannot count beyond 2,048."""
    stored = listed.stored
    is_counter = listed.role != "weight" and stored.size <= (listed.grouping.count if listed.grouping else 1)
    if dtype is None or is_counter or not is_floating(stored.dtype):
        return listed
    return replace(listed, stored=replace(stored, dtype=dtype))

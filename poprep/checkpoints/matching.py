"""Pairing a source's tensors with a session's variables. Nothing here changes the session."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from ipusim.errors import popart_exception
from ipusim.state import Variable
from ipusim.types import UINT32, Shape
from poprep.checkpoints.recipes import ByGroup, ByReplica, Recipe, Regrouped, Repeated, Reseeded
from poprep.checkpoints.selection import Choice, Only, Rename, matches, selected, weight_of
from poprep.checkpoints.source import Listed, MappingSource, Source
from poprep.checkpoints.target import Target
from poprep.files.dtypes import is_real
from poprep.job.agreement import describe

Regroup = Mapping[str, int | None] | None

_RANDOM_ROLES = ("seed", "rng_state")
_SEED_NAME = re.compile("seed|rng|rand", re.IGNORECASE)  # PopXL has no roles, and a pair of counters is no seed.

_RENAME = "Map the file's names to the session's with `rename`, where None drops a tensor."
_FRESH_STATE = "To start the optimizer afresh, pass only='weights'."
_CAST = "To convert dtypes, pass cast=True."
_REGROUP = "To join the groups along an axis and cut them anew, pass regroup={name or pattern: axis}."
_SAME_MODEL = "Build the session with the shapes and constants that were saved."
_WRITABLE = "Open memmaps as 'r+'."


@dataclass(frozen=True)
class Request:
    """The arguments of `load_checkpoint` that say what to load, and how."""

    strict: bool = True
    rename: Rename = None
    only: Only = None
    cast: bool = False
    regroup: Regroup = None


@dataclass
class Match:
    """What to load, by the variables' names, and what to tell the user."""

    recipes: dict[str, Recipe] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class _Difference(Exception):
    """Why a tensor cannot be loaded, as words that follow its name, and the remedy."""


def match(source: Source, target: Target, request: Request) -> Match:
    """Decide what to load, or raise one error that lists every difference, with the remedies that fit them."""
    is_chosen, regroup = Choice(request.only), _checked_regroup(request.regroup)
    names: dict[str, str] = {}
    recipes: dict[str, Recipe] = {}
    differences: dict[str, tuple[str, str]] = {}
    chosen = selected(source, request.rename, is_chosen)
    needed_ties = {source.listed[old].tie for new, old in chosen.items() if target.holder_of(new) in target.variables}
    for new, old in chosen.items():
        name, tie = target.holder_of(new), source.listed[old].tie
        if tie and tie in needed_ties and name not in target.variables:
            continue
        try:
            if names.setdefault(name, old) != old:
                _check_tie(source, names[name], old)
            elif recipe := _pair(source, old, name, target, request.cast, regroup):
                recipes[name] = recipe
        except _Difference as difference:
            label = repr(old) if new == old else f"{old!r} (renamed {new!r})"
            differences[name] = f"{label} {difference.args[0]}", difference.args[1]
            recipes.pop(name, None)
    for name, variable in target.variables.items():
        if name not in names and target.is_chosen(name, is_chosen) and not _may_lack(source, variable, target):
            differences[name] = f"{target.names_of(name)[0]!r} is only in the session", _remedy_for_name(variable.role)
    try:
        recipes |= _from_optimizer_dict(source, target, is_chosen, recipes)
    except popart_exception as error:
        differences["the optimizer"] = f"the optimizer's state does not fit. {error}", _FRESH_STATE
    for name in _orphaned_state(recipes, differences, names, target):
        del recipes[name]
        differences[name] = f"{name!r} is of no use without the rest of its weight's state", _FRESH_STATE

    listing = "".join(f"\n  {text}" for text, _ in differences.values())
    remedies = " ".join(dict.fromkeys(remedy for _, remedy in differences.values()))
    # Seeds have the same name in every model, so they alone are no match.
    if differences and all(recipe.variable.role in _RANDOM_ROLES for recipe in recipes.values()):
        raise popart_exception(
            f"Nothing in {source.label} matches this session:{listing}\nCheck that it is this model's. {remedies}"
        )
    if differences and request.strict:
        raise popart_exception(
            f"{source.label} does not match this session, which is unchanged:{listing}\n{remedies} To load only "
            "what matches, pass strict=False."
        )
    skipped = [f"These tensors were not loaded from {source.label}:{listing}"] if differences else []
    return Match(recipes, skipped + _notes(source, recipes.values()))


def _pair(
    source: Source, old: str, name: str, target: Target, cast: bool, regroup: Mapping[str, int | None]
) -> Recipe | None:
    """Return how to load a tensor, or None if the session has no need of it."""
    listed, variable = source.listed[old], target.variables.get(name)
    is_needless = listed.role != "weight" and (not target.trains or weight_of(name, listed.role) in target.frozen)
    if variable is None and (is_needless or listed.role == "other_state"):
        return None
    is_unsaved = variable.role == "other_state" if variable else target.model and name in target.model.unsaved
    if is_unsaved and not (variable and (listed.role == "other_state" or source.replicas)):
        return None  # Files of other libraries often have buffers that the model now computes for itself.
    if listed.optimizer and target.optimizer and listed.optimizer != target.optimizer:
        raise _Difference(f"is state of {listed.optimizer}, but the optimizer is {target.optimizer}", _FRESH_STATE)
    if variable is None:
        _check_constant(source, old, name, target)
        return None
    axes = (axis for pattern, axis in regroup.items() if any(matches(pattern, x, listed.role) for x in (name, old)))
    if name in target.in_model and listed.stored.shape == variable.host_shape:  # A model has all groups in one tensor.
        recipe: Recipe = ByGroup(source, old, variable)
    else:
        recipe = _recipe(source, old, variable, list(axes)[:1])
    if listed.stored.dtype not in _own_dtypes(name, target) and not (cast and is_real(listed.stored.dtype)):
        raise _Difference(f"is {_types(listed, variable)}", _CAST if is_real(listed.stored.dtype) else _SAME_MODEL)
    if name in target.read_only:
        raise _Difference("is a read-only memmap in the session", _WRITABLE)
    if listed.scale and name in target.scales:
        recipe.factor = target.scales[name] / listed.scale
    return recipe


def _own_dtypes(name: str, target: Target) -> list[np.dtype]:
    """A model's 64-bit tensor is the same as the 32-bit one that a device makes of it."""
    dtype = target.dtype_of(name)
    is_wide = target.model and dtype.kind in "if" and dtype.itemsize == 8
    return [dtype, target.variables[name].type.dtype, *([np.dtype(f"{dtype.kind}4")] if is_wide else [])]


def _check_tie(source: Source, first: str, other: str) -> None:
    """Two of the source's tensors are for one of the model's, so they must be equal."""
    tie = source.listed[first].tie
    if (tie is None or tie != source.listed[other].tie) and describe(source[first]) != describe(source[other]):
        raise _Difference(f"differs from {first!r}, but the model ties the two", "Rename one of them to None.")


def _from_optimizer_dict(
    source: Source, target: Target, is_chosen: Choice, loaded: Collection[str]
) -> dict[str, Recipe]:
    """Return how to load optimizer state that the source has in PyTorch's layout, rather than as named tensors."""
    optimizer = target.model.optimizer if target.model else None
    wanted = [
        name
        for name, x in target.variables.items()
        if (x.role == "loss_scale" or weight_of(name, x.role) in loaded) and target.is_chosen(name, is_chosen)
    ]
    if not (optimizer and wanted and _has_no_device_state(source) and source.extras.optimizer):
        return {}
    values = MappingSource(optimizer.values(source.extras.decode(source.extras.optimizer)))
    return {name: ByGroup(values, name, target.variables[name]) for name in wanted if name in values}


def _has_no_device_state(source: Source) -> bool:
    return source.replicas is None and all(x.role != "optimizer_state" for x in source.listed.values())


def _check_constant(source: Source, old: str, name: str, target: Target) -> None:
    role = source.listed[old].role
    if role != "weight" or (constant := target.constant(name)) is None:
        raise _Difference("is only in the file", _remedy_for_name(role))
    if target.constant_weights:
        raise popart_exception(
            f"Cannot load {source.label}: this session has compiled its weights, such as {name!r}, in as constants. "
            "Create it with SessionOptions.constantWeights = False."
        )
    if not np.array_equal(constant, source[old]):
        raise _Difference("is a constant in the session, and has another value in the file", _SAME_MODEL)


def _recipe(source: Source, name: str, variable: Variable, axes: list[int | None]) -> Recipe:
    """Fit the tensor's shape and groups to the variable's. `axes` has what `regroup` says of it, if anything."""
    listed, count, shape = source.listed[name], variable.grouping.count, variable.whole_shape
    groups, saved_shape = _groups(listed, shape)
    if (groups, saved_shape) == (count, shape) or (not listed.grouping and listed.stored.shape == variable.host_shape):
        is_per_replica = listed.per_replica and source.replicas == variable.grouping.replicas
        return (ByReplica if is_per_replica else ByGroup)(source, name, variable)
    is_seed = variable.role in _RANDOM_ROLES or _SEED_NAME.search(variable.name)
    if is_seed and saved_shape == shape == (2,) and listed.stored.dtype == variable.type.dtype == UINT32:
        return Reseeded(source, name, variable)
    text = f"is {_types(listed, variable)}"
    if groups != count:
        text = f"has {groups} replica group{'s' * (groups != 1)} in the file and {count} in the session: it {text}"
    if not axes:
        raise _Difference(text, _SAME_MODEL if groups == count else _REGROUP)
    if saved_shape == shape and (axes[0] is None or math.prod(shape) == 1):  # Such as a step count.
        rows = source[name].reshape(groups, math.prod(shape))
        if any(row.tobytes() != rows[0].tobytes() for row in rows[1:]):
            raise _Difference(f"{text}, and its groups are not equal", "Give `regroup` the axis that was cut.")
        return Repeated(source, name, variable)
    axis = axes[0]
    is_axis = axis is not None and len(saved_shape) == len(shape) and -len(shape) <= axis < len(shape)
    if axis is None or not is_axis or _joined(saved_shape, axis, groups) != _joined(shape, axis, count):
        remedy = "Give `regroup` the axis that was cut, counted in one group's tensor."
        raise _Difference(f"{text}, which are not one tensor cut along axis {axis}", remedy)
    return Regrouped(source, name, variable, axis % len(shape), groups)


def _groups(listed: Listed, like: Shape) -> tuple[int, Shape]:
    """The number of groups, and one group's shape. Where no groups were recorded, an extra first axis means them."""
    shape = listed.stored.shape
    has_axis = listed.grouping.count > 1 if listed.grouping else len(shape) == len(like) + 1
    return (shape[0], shape[1:]) if has_axis else (1, shape)


def _joined(shape: Shape, axis: int, groups: int) -> list[int]:
    return [length * groups if index == axis % len(shape) else length for index, length in enumerate(shape)]


def _types(listed: Listed, variable: Variable) -> str:
    return f"{listed.stored} in the file and {variable.type.with_shape(variable.host_shape)} in the session"


def _may_lack(source: Source, variable: Variable, target: Target) -> bool:
    """Other formats have no place for a seed, and only a session's checkpoint of version 2 has all frozen weights."""
    if variable.role == "other_state" or (source.only and not target.is_chosen(variable.name, Choice(source.only))):
        return True
    if variable.name in target.in_model:
        return not source.has_whole_model
    if target.model and variable.role in ("optimizer_state", "loss_scale"):  # As PyTorch loads a bare `state_dict`.
        return _has_no_device_state(source)
    if variable.name in target.frozen:
        return not source.has_frozen_weights
    return variable.role in _RANDOM_ROLES and source.replicas is None


def _remedy_for_name(role: str) -> str:
    return _RENAME if role == "weight" else _FRESH_STATE


def _orphaned_state(
    recipes: Mapping[str, Recipe], differing: Collection[str], names: Collection[str], target: Target
) -> list[str]:
    """Optimizer state that fits, but would mislead without its siblings, such as a step count beside zero moments.

    A sibling that only one side has is harmless if the optimizer is known to be the same, as when momentum is added.
    """
    unfit = {weight_of(name, "optimizer_state") for name in differing if name in names and name in target.variables}
    incomplete = {weight_of(name, "optimizer_state") for name in differing}
    return [
        name
        for name, recipe in recipes.items()
        if (weight := weight_of(name, recipe.variable.role)) is not None
        and weight in (unfit if recipe.source.listed[recipe.name].optimizer else incomplete)
    ]


def _notes(source: Source, recipes: Collection[Recipe]) -> list[str]:
    """Warnings about tensors that load, but not exactly as they were."""
    notes = []
    if merged := [x for x in recipes if x.source.listed[x.name].per_replica and not x.per_replica]:
        replicas = merged[0].variable.grouping.replicas
        notes.append(
            f"{source.label} has a value of {', '.join(repr(x.name) for x in merged)} for each of {source.replicas} "
            f"replicas, but this session has {'other groups' if replicas == source.replicas else replicas}. Every "
            "replica gets the value of its group's first replica."
        )
    for recipe in (x for x in recipes if isinstance(x, Reseeded)):
        saved, count = source.listed[recipe.name].stored.size // 2, recipe.variable.grouping.count
        outcome = "The missing ones are derived from those" if count > saved else "The others are left out"
        notes.append(
            f"{source.label} has the random seed {recipe.name!r} for {saved} replica groups, but this session has "
            f"{count}. {outcome}, so random numbers will differ from the saved run's."
        )
    return notes


def _checked_regroup(regroup: Regroup) -> dict[str, int | None]:
    try:
        items = () if regroup is None else regroup.items()
        return {str.__str__(name): None if axis is None else operator.index(axis) for name, axis in items}
    except (AttributeError, TypeError):
        raise TypeError(f"regroup maps names or patterns to axes, as in {{'*.query': 1}}; not {regroup!r}.") from None

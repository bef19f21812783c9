"""The objects that a program passes as `extras`: collecting their states from all instances, and giving them back."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ipusim.errors import popart_exception
from poprep.checkpoints import background
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.host_random import HostRandomState, random_state_for
from poprep.checkpoints.source import Source
from poprep.checkpoints.torch_layout import optimizer_state_dict
from poprep.job.agreement import agree, describe, exchange
from poprep.job.distribution import Distribution
from poprep.job.together import jointly
from poprep.session.protocol import ModelState, Stateful

GivenExtras = Mapping[str, Stateful] | None


def checked(extras: GivenExtras) -> dict[str, Stateful]:
    """Return the argument `extras` as a dict, or raise TypeError."""
    if not isinstance(extras := {} if extras is None else extras, Mapping):
        raise TypeError(f"extras maps names to objects, as in {{'loader': loader}}; not {type(extras).__name__}.")
    for name, extra in extras.items():
        if not isinstance(name, str):
            raise TypeError(f"The name of an extra must be text, not {name!r}.")
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise TypeError(
                f"The extra {name!r}, of type {type(extra).__name__}, lacks state_dict() or load_state_dict(). Pass "
                "the object rather than its state, and put plain values in the metadata."
            )
    return dict(extras)


def collected(distribution: Distribution, call: str, given: Mapping[str, Stateful], model: ModelState | None) -> Extras:
    """Return the present states. Every rank calls this. The ranks of a spread job are one program: the first counts."""
    optimizer = model.optimizer if model else None
    name_of_optimizer = next((name for name, x in given.items() if optimizer and x is optimizer.owner), None)
    agree(distribution, call, {"the list of extras": repr(sorted(given))}, "Give every rank the same names.")
    extras = Extras()

    def add(name: str, extra: Stateful) -> None:
        states = _states_by_instance(distribution, call, name, extra)
        jointly(distribution, call, lambda: extras.add(name, states))

    for name in sorted(given.keys() - {name_of_optimizer}):
        add(name, given[name])
    for name, extra in model.extras.items() if model else ():
        with _warning_instead(True):
            add(name, extra)
    if optimizer:
        with _warning_instead(name_of_optimizer is None):
            jointly(distribution, call, lambda: extras.add_optimizer(name_of_optimizer, optimizer.settings()))
    return extras


@contextmanager
def _warning_instead(is_unasked: bool) -> Iterator[None]:
    """A state that the program did not list, and that cannot be stored, must not cost it the weights."""
    try:
        yield
    except popart_exception as error:
        if not is_unasked:
            raise
        background.warn(f"The checkpoint leaves out one state. {error}")


def _states_by_instance(distribution: Distribution, call: str, name: str, extra: Stateful) -> list[Any]:
    """Return one state if all are equal. Only states that differ are sent, since an extra may be a whole model."""
    state, own = jointly(distribution, call, extra.state_dict), Extras()
    if distribution.mode != "instances":
        return [state]
    jointly(distribution, call, lambda: own.add(name, [state]))
    summary = json.dumps([own.states, [describe(read()) for read in own.arrays.values()]])
    if len(set(exchange(distribution, summary, call).values())) == 1:
        return [state]
    others = map(Extras.from_inline, exchange(distribution, own.inline(), call).values())
    return [other.decode(other.states[name][0]) for other in others]


class Restoring:
    """Gives the program's objects their states from a source."""

    def __init__(self, given: Mapping[str, Stateful], model: ModelState | None, is_whole: bool) -> None:
        """`is_whole` says that all of the model is being loaded, and so its own extras too."""
        self._optimizer = optimizer = model.optimizer if model else None
        self._own = dict(model.extras) if model and is_whole else {}
        self._given = {name: x for name, x in given.items() if not (optimizer and x is optimizer.owner)}
        self._needs_settings = len(self._given) < len(given)
        # A scheduler's state lacks the present learning rate, from which most schedulers compute the next.
        self._has_scheduler = any(optimizer and getattr(x, "optimizer", 0) is optimizer.owner for x in given.values())
        self._states: dict[str, Any] = {}
        self._settings: Any = None
        self.is_needed = bool(given or self._own)

    def read(self, source: Source) -> Extras:
        """Return those of the source's extras that are asked for, with the optimizer's state whole where it must be."""
        saved, result = source.extras, Extras()
        for name in self._given | self._own:
            if name in saved.states:
                result.add(name, list(map(saved.decode, saved.states[name])))
            elif saved.optimizer and name in (saved.optimizer_name, "optimizer"):
                result.add(name, [optimizer_state_dict(source)])
        if saved.optimizer and (self._needs_settings or self._has_scheduler):
            result.add_optimizer(None, saved.decode(saved.optimizer) | {"state": {}})
        return result

    def prepare(self, extras: Extras, distribution: Distribution, strict: bool, label: str) -> list[str]:
        """Choose this instance's states from what `read` returned, and return warnings. Nothing changes yet."""
        missing = [repr(name) for name in self._given if name not in extras.states]
        missing += ["the optimizer"] if self._needs_settings and not extras.optimizer else []
        if missing and strict:
            raise popart_exception(
                f"{label} has no state of {', '.join(missing)}, so nothing was loaded. `poprep inspect` lists a file's "
                "extras. Leave the others out of `extras`, or pass strict=False."
            )
        ranks = distribution.ranks if distribution.mode == "instances" else [distribution.layout.rank]
        instance = ranks.index(distribution.layout.rank)
        for name, encoded in extras.states.items():
            if len(encoded) in (1, len(ranks)):
                self._states[name] = extras.decode(encoded[instance % len(encoded)])
            elif isinstance(self._given.get(name), HostRandomState):
                self._states[name] = random_state_for(instance, list(map(extras.decode, encoded)))
            else:
                raise popart_exception(
                    f"In {label}, each of {len(encoded)} instances has its own state of {name!r}, but this job has "
                    f"{len(ranks)}, so nothing was loaded. Start as many as before, or leave {name!r} out of `extras`."
                )
        if self._optimizer and extras.optimizer:
            self._settings = extras.decode(extras.optimizer)
            self._optimizer.check_groups(self._settings)
        return [f"{label} has no state of {', '.join(missing)}."] if missing else []

    @contextmanager
    def applied(self, distribution: Distribution, call: str) -> Iterator[None]:
        """Load the states around the block that loads the tensors. If an object refuses its state, all are put back."""

        def load() -> None:
            for name, state in self._states.items():
                extra = (self._given | self._own)[name]
                undo.callback(extra.load_state_dict, copy.deepcopy(extra.state_dict()))
                extra.load_state_dict(state)

        with ExitStack() as undo:
            if self.is_needed:
                jointly(distribution, call, load)
            undo.pop_all()
        yield
        if self._optimizer and self._settings:  # Last, because the tensors were matched to the present settings.
            self._optimizer.load_settings(self._settings)

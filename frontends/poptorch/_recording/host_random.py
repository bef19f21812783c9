"""Refusing draws from Python's and NumPy's generators, which `forward` would make once and every step would reuse.

The functions of `random` and `numpy.random` are replaced, which gives the line of a draw and tells threads apart. A
draw that goes round them, from a generator object or after `from random import ...`, shows as a change of state.
"""

from __future__ import annotations

import functools
import operator
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import torch

from ipusim.site import callers
from poptorch._recording.recorder import Recorder, active
from poptorch._torch_internals import replaced
from poptorch.poptorch_core import Error

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_GLOBAL = {random: random.random.__self__, np.random: np.random.get_state.__self__}  # type: ignore[attr-defined]
_FUNCTIONS = {
    library: [name for name in library.__all__ if hasattr(generator, name) or name in ("ranf", "sample")]
    for library, generator in _GLOBAL.items()
}
_UNIT = ("random", "rand", "random_sample", "uniform")
"""Without arguments, these give one number from [0, 1)."""


def _refusal(source: str, location: str = "") -> Error:
    return Error(
        f"The model draws from {source}, but `forward` runs only once, so every step would get the same numbers. Draw "
        "with torch.rand or the like, and choose with torch.where. Or draw outside the model and pass the result as a "
        "tensor, or call the function that draws through poptorch.CPU.",
        location=location,
    )


class _Draw:
    """A number between two bounds. It can only be compared with one outside them, as a probability of 0 is."""

    def __init__(self, low: float, high: float, refusal: Error) -> None:
        self.low, self.high, self.refusal = low, high, refusal
        self.is_settled = False

    def _compare(self, other: Any, compare: Callable[[Any, Any], bool]) -> bool:
        if not isinstance(other, int | float) or self.low < other < self.high:
            raise self.refusal
        self.is_settled = True
        return compare((self.low + self.high) / 2, other)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.refusal

    __lt__, __le__ = (functools.partialmethod(_compare, compare=operator.lt),) * 2
    __gt__, __ge__ = (functools.partialmethod(_compare, compare=operator.gt),) * 2
    __bool__ = __float__ = __array__ = __eq__ = __ne__ = __format__ = _refuse


class HostDraws:
    """Watches the generators during one recording."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._states: dict[Any, tuple[str, bytes]] = {}
        """Each watched generator's name and expected state."""
        self._moved: list[str] = []
        self._seeded: set[types.ModuleType] = set()
        self._draws: list[_Draw] = []
        self._lock = threading.RLock()

    @contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator[None]:
        """Raise Error if the block uses a random number of the host's."""
        for library, generator in _GLOBAL.items():
            self._watch(generator, f"the generator of `{library.__name__}`")
        for name, x in _within_reach(module):
            if issubclass(type(x), _GENERATORS) and type(x) is not random.SystemRandom:
                self._watch(x, f"the generator '{name}'")
        with ExitStack() as stack:
            for library, names in _FUNCTIONS.items():
                for name in names:
                    stack.enter_context(replaced(library, name, self._intercepted(library, name)))
            fresh = functools.partial(self._default_rng, np.random.default_rng)
            stack.enter_context(replaced(np.random, "default_rng", fresh))
            for name in ("seed", "setstate"):
                stack.enter_context(replaced(random.Random, name, self._seeding(getattr(random.Random, name))))
            for name in ("random", "getrandbits", "randbytes"):
                stack.enter_context(replaced(random.SystemRandom, name, self._refusing(name)))
            try:
                yield
            except (TypeError, AttributeError, RuntimeError) as error:  # It may have met a _Draw in place of a float.
                for draw in (draw for draw in self._draws if not draw.is_settled):
                    raise draw.refusal from error
                raise
            with self.excused():
                if self._moved:
                    raise _refusal(self._moved[0])

    @contextmanager
    def excused(self, generators: Iterable[Any] | None = None) -> Iterator[None]:
        """Let the block draw from these generators, or from all."""
        with self._lock:
            watched = {x: self._states[x] for x in generators or self._states}
            self._moved += [name for x, (name, state) in watched.items() if _state(x) != state]
            try:
                yield
            finally:
                self._states |= {x: (name, _state(x)) for x, (name, _) in watched.items()}

    def _watch(self, generator: Any, name: str) -> None:
        with self._lock:
            self._states.setdefault(generator, (name, _state(generator)))

    def _default_rng(self, make: Callable[..., Any], seed: Any = None) -> Any:
        generator = make(seed)
        if seed is None and active.get() is self._recorder:
            self._watch(generator, f"the generator that it makes {self._recorder.describe_caller()}")
        return generator

    def _seeding(self, own: Callable[..., None]) -> Callable[..., None]:
        """Watch a `random.Random` from when the system seeds it, as it does a new one, until it gets a fixed seed."""

        def seed(generator: random.Random, *args: Any, **kwargs: Any) -> None:
            own(generator, *args, **kwargs)
            if self._is_model_calling():
                self._states.pop(generator, None)
                if (args[0] if args else kwargs.get("a", kwargs.get("state"))) is None:
                    self._watch(generator, f"the generator that it makes {self._recorder.describe_caller()}")

        return seed

    def _refusing(self, name: str) -> Callable[..., Any]:
        own = getattr(random.SystemRandom, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            if self._is_model_calling():
                raise _refusal(f"random.SystemRandom {self._recorder.describe_caller()}", self._recorder.source())
            return own(*args, **kwargs)

        return draw

    def _is_model_calling(self) -> bool:
        """Python's own modules and PyTorch draw too, for example to name a temporary file."""
        packages = (module.partition(".")[0] for module, _ in callers())
        caller = next((name for name in packages if name not in ("poptorch", "random", "secrets")), "")
        return active.get() is self._recorder and caller != "torch" and caller not in sys.stdlib_module_names

    def _intercepted(self, library: types.ModuleType, name: str) -> Callable[..., Any]:
        function, recorder = getattr(library, name), self._recorder

        def call(*args: Any, **kwargs: Any) -> Any:
            if active.get() is recorder and "state" not in name:
                if name == "seed":  # After a fixed seed, PyTorch too would get the same numbers at every step.
                    is_fixed = any(x is not None for x in (*args, *kwargs.values()))
                    (self._seeded.add if is_fixed else self._seeded.discard)(library)
                elif library not in self._seeded:
                    refusal = _refusal(f"{library.__name__}.{name} {recorder.describe_caller()}", recorder.source())
                    bounds = args if name == "uniform" and len(args) == 2 else None if args else (0, 1)
                    if name not in _UNIT or kwargs or not bounds or not all(isinstance(x, int | float) for x in bounds):
                        raise refusal
                    self._draws.append(_Draw(min(bounds), max(bounds), refusal))
                    return self._draws[-1]
            with self.excused([_GLOBAL[library]]):
                return function(*args, **kwargs)

        return call


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _within_reach(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the modules' attributes with what those hold, and the global and enclosed names of their functions."""
    functions: dict[Any, None] = {}
    for part in module.modules():
        for name, x in (*vars(part).items(), *vars(type(part)).items()):
            yield name, x
            if isinstance(x, types.FunctionType):
                functions[x] = None
            elif isinstance(x, list | tuple):
                yield from ((name, item) for item in x)
            else:
                yield from ((f"{name}.{key}", item) for key, item in getattr(x, "__dict__", {}).items())
    for names in {id(function.__globals__): function.__globals__ for function in functions}.values():
        yield from list(names.items())
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # The name has no value yet.
                yield name, cell.cell_contents

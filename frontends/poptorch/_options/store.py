"""Named values that can be frozen."""

from __future__ import annotations

import copy
import operator
from typing import Any

from typing_extensions import Self


class OptionStore:
    """Values that read and write like attributes. A deep copy of a frozen store can be changed again."""

    _frozen = False

    def __init__(self, **default_values: Any) -> None:
        self._values = default_values

    def set(self, **kwargs: Any) -> None:
        """Change values that exist already."""
        for option, value in kwargs.items():
            self.checkIsFrozen(option)
            require(self.exists(option), f"Invalid option {option}, valid options are {list(self._values)}")
            self._values[option] = value

    def createOrSet(self, **kwargs: Any) -> None:
        """Change or add values."""
        self.checkIsFrozen(", ".join(kwargs))
        self._values.update(kwargs)

    def exists(self, option: str) -> bool:
        """Tell whether the option has a value."""
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        """Remove the option's value, if it has one."""
        self.checkIsFrozen(option)
        self._values.pop(option, None)

    def checkIsFrozen(self, option: str | None = None) -> None:
        """Raise AttributeError if an executor or a DataLoader has taken these options."""
        if self._frozen:
            raise AttributeError(
                f"Can't modify frozen Options{f' ({option})' if option else ''}: an executor or a DataLoader uses "
                "them. Change a copy from clone()."
            )

    def toDict(self) -> dict[str, Any]:
        """Return the values by name."""
        return dict(self._values)

    def _with(self, **values: Any) -> Self:
        self.createOrSet(**values)
        return self

    def _freeze(self) -> None:
        self._frozen = True
        for part in self._parts():
            part._freeze()

    def _parts(self) -> list[OptionStore]:
        return [part for part in vars(self).values() if isinstance(part, OptionStore)]

    def __getattr__(self, option: str) -> Any:
        if option not in (values := vars(self).get("_values", {})):
            raise AttributeError(f"{type(self).__name__} has no option '{option}'. It has {', '.join(values)}.")
        return values[option]

    def __setattr__(self, option: str, value: Any) -> None:
        if option.startswith("_"):
            super().__setattr__(option, value)
        else:
            self.set(**{option: value})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        result = object.__new__(type(self))
        vars(result).update(copy.deepcopy(vars(self), memo), _frozen=False)
        return result

    def __repr__(self) -> str:
        items = [*(f"{key}={value!r}" for key, value in self._values.items()), *map(repr, self._parts())]
        return f"{type(self).__name__}({', '.join(items)})"


def require(condition: Any, message: str) -> None:
    """Refuse an argument with the AssertionError that PopTorch programs expect, even under `python -O`."""
    if not condition:
        raise AssertionError(message)


def count(value: Any, what: str, least: int = 1) -> int:
    """Return a whole number that is at least `least`."""
    is_whole = hasattr(value, "__index__")
    require(is_whole and value >= least, f"{what} must be an integer of at least {least}, but is {value!r}.")
    return operator.index(value)


def member(value: Any, kind: Any) -> Any:
    """Return a member of the enumeration `kind`."""
    require(isinstance(value, kind), f"Expected a poptorch.{kind.__name__}, one of {list(kind.__members__)}: {value!r}")
    return value

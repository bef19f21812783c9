"""Finding and replacing the tensors in nested arguments and results."""

from __future__ import annotations

import abc
import copy
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from enum import Enum
from typing import Any

import torch

_OPAQUE = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, Enum)


class ICustomArgParser(abc.ABC):
    """Tells executors where the tensors are in a class of your own. See `registerCustomArgParser`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yield each tensor of `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Return an object like `original_structure`, with the tensors taken in that order from the iterator."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    """Use `arg_parser` for arguments and results of this type, rather than look through their attributes."""
    if not isinstance(arg_parser, ICustomArgParser):
        raise TypeError(f"A parser must derive from poptorch.ICustomArgParser, but {arg_parser!r} does not.")
    _parsers[arg_data_type] = arg_parser


def leaves(tree: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, and each other value that holds none, with a path such as `x[0].mask`."""
    if (parser := _parser(tree)) is not None:
        yield from ((f"{path}[{index}]", x) for index, x in enumerate(parser.yieldTensors(tree)))
        return
    children = {} if id(tree) in above else _children(tree)
    step = "{}[{!r}]" if isinstance(tree, tuple | list | MutableMapping) else "{}.{}"
    found = [leaf for key, x in children.items() for leaf in leaves(x, step.format(path, key), (*above, id(tree)))]
    yield from found if any(isinstance(x, torch.Tensor) for _, x in found) else [(path, tree)]


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """Return the tensors, in the order in which `rebuild` replaces them."""
    return [x for _, x in leaves(tree) if isinstance(x, torch.Tensor)]


def flat_tensors(x: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors among the arguments of one of torch's functions, which nest only in plain containers."""
    if isinstance(x, torch.Tensor):
        yield x
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from flat_tensors(item)


def map_flat(x: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Return such arguments with `function` applied to each tensor."""
    if isinstance(x, torch.Tensor):
        return function(x)
    if isinstance(x, dict):
        return {key: map_flat(item, function) for key, item in x.items()}
    return type(x)(map_flat(item, function) for item in x) if isinstance(x, tuple | list) else x


def rebuild(tree: Any, tensors: Iterator[Any], above: tuple[int, ...] = ()) -> Any:
    """Return a copy of `tree` that holds the next items of `tensors` in place of its own."""
    if isinstance(tree, torch.Tensor):
        return next(tensors)
    if (parser := _parser(tree)) is not None:
        return parser.reconstruct(tree, tensors)
    old = {} if id(tree) in above else _children(tree)
    new = {key: rebuild(x, tensors, (*above, id(tree))) for key, x in old.items()}
    if all(new[key] is x for key, x in old.items()):
        return tree
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))(list(new.values()))
    result = copy.copy(tree)
    target = result if isinstance(tree, list | MutableMapping) else vars(result)
    for key, x in new.items():
        target[key] = x
    return result


def _parser(tree: Any) -> ICustomArgParser | None:
    return next((_parsers[kind] for kind in type(tree).__mro__ if kind in _parsers), None) if _parsers else None


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, MutableMapping):
        return dict(tree.items())
    return {} if isinstance(tree, _OPAQUE) else getattr(tree, "__dict__", {})

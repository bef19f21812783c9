"""Einstein summation, built from transposes, sums and matrix products, which give it its gradient and its bits."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose, reduce_sum
from ipusim.ops.slicing import Slice
from ipusim.types import check
from ipusim.value import Value

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Operand(NamedTuple):
    value: Value
    labels: list[str]

    def lengths(self, labels: Sequence[str]) -> list[int]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Value:
        return _permuted(self.value, [self.labels.index(label) for label in labels])

    def summed_to(self, needed: set[str]) -> _Operand:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        return _Operand(reduce_sum(self.value, axes), [label for label in self.labels if label in needed])


def einsum(equation: str, *values: Value) -> Value:
    """As `np.einsum`. Operands are contracted from left to right."""
    terms, output = _parse(equation, values)
    lengths: dict[str, int] = {}
    for value, term in zip(values, terms):
        for label, length in zip(term, value.shape):
            known = lengths.get(label, 1)
            check(
                1 in (known, length) or known == length, f"In '{equation}', {label} is both {known} and {length} long."
            )
            lengths[label] = known if length == 1 else length
    result, *others = (_distinct_axes(value, term) for value, term in zip(values, terms))
    for index, other in enumerate(others):
        result = _contract(
            result, other, {*output, *(label for later in others[index + 1 :] for label in later.labels)}
        )
    result = result.summed_to(set(output))
    return result.arranged([label for label in output if label in result.labels]).reshape(
        map(lengths.__getitem__, output)
    )


def _parse(equation: str, values: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """Label every axis. Those under an ellipsis are numbered from the right, which is how they broadcast."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    check(match, f"'{equation}' is not an Einsum equation. Write one such as 'bij,bjk->bik'.")
    assert match
    texts = match[1].split(",")
    check(len(texts) == len(values), f"'{equation}' has {len(texts)} operands, but {len(values)} were given.")
    unnamed = [value.rank - len(text.replace("...", "")) for text, value in zip(texts, values)]
    for text, value, count in zip(texts, values, unnamed):
        check(count == 0 or (count > 0 and "..." in text), f"In '{equation}', '{text}' does not fit {value.type}.")

    def labelled(text: str, count: int) -> list[str]:
        head, dots, tail = text.partition("...")
        return [*head, *(f"axis {axis}" for axis in range(-count, 0) if dots), *tail]

    uses = Counter(letter for letter in match[1] if letter.isalpha())
    implicit = "..." + "".join(sorted(letter for letter, count in uses.items() if count == 1))
    output = labelled(implicit if match[2] is None else match[2], max(unnamed))
    terms = list(map(labelled, texts, unnamed))
    valid = len(set(output)) == len(output) and set(output) <= {label for term in terms for label in term}
    check(valid, f"In '{equation}', each output letter must appear once there, and in some operand.")
    return terms, output


def _distinct_axes(x: Value, labels: list[str]) -> _Operand:
    """Drop the axes of length 1, which broadcast, and take the diagonal of axes that share a label."""
    labels = [label for label, length in zip(labels, x.shape) if length != 1]
    x = x.reshape(length for length in x.shape if length != 1)
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        order = sorted(range(x.rank), key=[other == label for other in labels].__getitem__)
        count, length = labels.count(label), x.shape[labels.index(label)]
        x = _permuted(x, order)
        others, step = x.shape[:-count], sum(length**power for power in range(count))
        x = Slice((*((0, n, 1) for n in others), (0, length**count, step)))(x.reshape((*others, length**count)))
        labels = [*(other for other in labels if other != label), label]
    return _Operand(x, labels)


def _contract(a: _Operand, b: _Operand, needed: set[str]) -> _Operand:
    a, b = a.summed_to(needed | set(b.labels)), b.summed_to(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(x: _Operand, first: list[str], second: list[str]) -> Value:
        shape = (*x.lengths(batch), math.prod(x.lengths(first)), math.prod(x.lengths(second)))
        return x.arranged([*batch, *first, *second]).reshape(shape)

    product = MatMul()(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Operand(product.reshape((*a.lengths(batch + rows), *b.lengths(columns))), [*batch, *rows, *columns])


def _permuted(x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else Transpose(tuple(order))(x)

"""Connectionist temporal classification: the loss, and beam search. Log probabilities are `[time, batch, classes]`."""

from __future__ import annotations

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Op
from ipusim.types import UINT32, TensorType, check, check_float
from ipusim.value import Value


class CtcLoss(Op):
    """For each sequence, minus the log of the total probability of the alignments that spell its target."""

    blank: int = 0
    zero_infinity: bool = False
    """A target that cannot fit its sequence gives a loss and a gradient of zero."""

    def infer(self, x: TensorType, targets: TensorType, lengths: TensorType, target_lengths: TensorType) -> TensorType:
        _check_inputs(x, self.blank, input_lengths=lengths, target_lengths=target_lengths)
        fits = targets.rank == 2 and targets.shape[0] == x.shape[1] and targets.dtype.kind in "iu"
        check(fits, f"The targets must be integers of shape [{x.shape[1]}, longest target], but they are {targets}.")
        return x.with_shape(x.shape[1:2])

    def run_row(self, *inputs: np.ndarray) -> np.ndarray:
        loss = -_Lattice(self.blank, *inputs).log_likelihood
        return np.where(np.isinf(loss), 0, loss) if self.zero_infinity else loss

    def grad(self, dy: Value, *inputs_and_y: Value) -> tuple[Value | None, ...]:
        return CtcLossGrad(self.blank, self.zero_infinity)(dy, *inputs_and_y[:-1]), None, None, None


class CtcLossGrad(Op):
    blank: int = 0
    zero_infinity: bool = False

    def infer(self, dy: TensorType, x: TensorType, *labels: TensorType) -> TensorType:
        return x

    def run_row(self, dy: np.ndarray, x: np.ndarray, *labels: np.ndarray) -> np.ndarray:
        lattice = _Lattice(self.blank, x, *labels)
        occupancy = lattice.occupancy()
        if self.zero_infinity:
            occupancy[:, np.isinf(lattice.log_likelihood)] = 0
        dx = np.zeros(x.shape)
        for node, symbols in enumerate(lattice.symbols.T):
            dx[:, np.arange(len(dy)), symbols] -= occupancy[:, :, node] * dy
        return dx


class _Lattice:
    """The alignments of a batch. Its nodes are each target's symbols, with a blank before, between and after them."""

    def __init__(
        self, blank: int, x: np.ndarray, targets: np.ndarray, lengths: np.ndarray, target_lengths: np.ndarray
    ) -> None:
        (time, batch, classes), longest = x.shape, targets.shape[1]
        _check_range("input length", lengths, time)
        _check_range("target length", target_lengths, longest)
        used = np.arange(longest) < target_lengths[:, None]
        _check_range("target", targets[used], classes - 1)
        self.lengths = lengths.astype(np.intp)
        self.symbols = np.full((batch, 2 * longest + 1), blank)
        self.symbols[:, 1::2] = np.where(used, targets, blank)
        self.emitted = np.take_along_axis(x, self.symbols[None], 2).astype(np.float64)
        # A path may jump a blank only between two different symbols.
        self.jump = np.where(self.symbols[:, 2:] != self.symbols[:, :-2], 0, -np.inf)
        from_end = 2 * target_lengths[:, None].astype(np.intp) - np.arange(2 * longest + 1)
        self.final = np.where((from_end == 0) | (from_end == 1), 0, -np.inf)
        self.prefixes = np.full((time + 1, *self.symbols.shape), -np.inf)
        self.prefixes[0, :, 0] = 0
        for t in range(time):
            self.prefixes[t + 1] = _advance(self.prefixes[t], self.jump) + self.emitted[t]
        self.log_likelihood = np.logaddexp.reduce(self.prefixes[self.lengths, np.arange(batch)] + self.final, 1)

    def occupancy(self) -> np.ndarray:
        """The share of the likelihood that passes through each node at each time, `[time, batch, nodes]`."""
        shares, suffixes = np.empty_like(self.emitted), np.full(self.final.shape, -np.inf)
        for t in reversed(range(len(shares))):
            suffixes = np.where((self.lengths == t + 1)[:, None], self.final, suffixes)
            shares[t] = np.exp(self.prefixes[t + 1] + suffixes - self.log_likelihood[:, None])
            onward = np.where((t < self.lengths)[:, None], suffixes + self.emitted[t], -np.inf)
            suffixes = _advance(onward[:, ::-1], self.jump[:, ::-1])[:, ::-1]
        shares[np.arange(len(shares))[:, None] >= self.lengths] = 0
        return shares


class CtcBeamSearch(Op):
    """The likeliest labellings of each sequence: their log probabilities, lengths and zero-padded labels."""

    blank: int = 0
    beam_width: int = 100
    top_paths: int = 1

    def infer(self, x: TensorType, lengths: TensorType) -> tuple[TensorType, ...]:
        _check_inputs(x, self.blank, data_lengths=lengths)
        check(
            0 < self.top_paths <= self.beam_width,
            f"The number of top paths, {self.top_paths}, must be from 1 to the beam width, {self.beam_width}.",
        )
        shape = (x.shape[1], self.top_paths)
        return x.with_shape(shape), TensorType(shape, UINT32), TensorType((*shape, x.shape[0]), UINT32)

    def run_row(self, x: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        _check_range("data length", lengths, len(x))
        scores = np.full((len(lengths), self.top_paths), -np.inf)
        counts, labels = np.zeros(scores.shape, UINT32), np.zeros((*scores.shape, len(x)), UINT32)
        for sequence, length in enumerate(lengths):
            for rank, (prefix, score) in enumerate(self._search(x[:length, sequence])[: self.top_paths]):
                scores[sequence, rank], counts[sequence, rank] = score, len(prefix)
                labels[sequence, rank, : len(prefix)] = prefix
        return scores, counts, labels

    def _search(self, x: np.ndarray) -> list[tuple[tuple[int, ...], float]]:
        """Each prefix has two scores: of its alignments that end in a blank, and of those that end in a symbol."""
        prefixes: list[tuple[int, ...]] = [()]
        in_blank, in_symbol = np.zeros(1), np.full(1, -np.inf)
        for step in x.astype(np.float64):
            total, places = np.logaddexp(in_blank, in_symbol), {prefix: i for i, prefix in enumerate(prefixes)}
            last = np.array([prefix[-1] if prefix else self.blank for prefix in prefixes], np.intp)
            extended = total[:, None] + step
            extended[np.arange(len(last)), last] = in_blank + step[last]  # A repeat needs a blank in between.
            extended[:, self.blank] = -np.inf
            repeated = in_symbol + step[last]
            for place, prefix in enumerate(prefixes):
                if prefix and (parent := places.get(prefix[:-1])) is not None:
                    repeated[place] = np.logaddexp(repeated[place], extended[parent, prefix[-1]])
                    extended[parent, prefix[-1]] = -np.inf
            in_blank = np.concatenate([total + step[self.blank], np.full(extended.size, -np.inf)])
            in_symbol = np.concatenate([repeated, extended.ravel()])
            total = np.logaddexp(in_blank, in_symbol)
            best = np.argsort(-total, kind="stable")[: self.beam_width]
            best = best[total[best] > -np.inf]
            origins = [divmod(index - len(prefixes), len(step)) for index in best.tolist()]
            prefixes = [prefixes[i] if at < 0 else (*prefixes[at], symbol) for i, (at, symbol) in zip(best, origins)]
            in_blank, in_symbol = in_blank[best], in_symbol[best]
        return list(zip(prefixes, np.logaddexp(in_blank, in_symbol)))


def _advance(scores: np.ndarray, jump: np.ndarray) -> np.ndarray:
    """Sum, in log space, the ways into each node: staying, stepping from the last node, or jumping over it."""
    result = scores.copy()
    result[:, 1:] = np.logaddexp(result[:, 1:], scores[:, :-1])
    result[:, 2:] = np.logaddexp(result[:, 2:], scores[:, :-2] + jump)
    return result


def _check_inputs(x: TensorType, blank: int, **lengths: TensorType) -> None:
    check_float(x)
    check(x.rank == 3, f"The log probabilities must have shape [time, batch, classes], but they are {x}.")
    check(0 <= blank < x.shape[2], f"The blank, {blank}, must be one of the {x.shape[2]} classes.")
    for name, given in lengths.items():
        fits = given.shape == x.shape[1:2] and given.dtype.kind in "iu"
        check(fits, f"The {name.replace('_', ' ')} must be integers of shape [{x.shape[1]}], but they are {given}.")


def _check_range(name: str, values: np.ndarray, largest: int) -> None:
    if (outside := values[(values < 0) | (values > largest)]).size:
        raise poplar_application_runtime_error(f"A CTC {name} is {outside[0]}, but it must be from 0 to {largest}.")

"""The host's side of a session's random seed, from which the state of stochastic rounding starts too."""

from __future__ import annotations

import operator
import time

import numpy as np

from ipusim.errors import popart_exception
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME, SEED_NAME
from poprep.job.agreement import exchange
from poprep.session.core import SessionCore


def seed_words(seed: int) -> np.ndarray:
    """Return the low and the high word of a 64-bit seed."""
    if not 0 <= operator.index(seed) < 2**64:
        raise popart_exception(f"A random seed must lie between 0 and 2**64 - 1, but it is {seed}.")
    return np.array(divmod(int(seed), 2**32)[::-1], np.uint32)


def choose_first_seed(core: SessionCore, words: np.ndarray | None) -> None:
    """Give every rank the first rank's `words`, or else a seed from its clock."""
    if SEED_NAME in core.host:
        own = seed_words(time.time_ns()) if words is None else words
        core.host[SEED_NAME] = np.array(exchange(core.distribution, own.tolist())[0], np.uint32)


def restart_seeds(core: SessionCore, seed: int | None = None) -> None:
    """Start the random sequence again, from `seed` or else from the host's."""
    if SEED_NAME in core.host:
        names = [name for name in (SEED_NAME, ROUNDING_STATE_NAME) if name in core.host]
        words = core.host[SEED_NAME] if seed is None else seed_words(seed)
        core.host.update({name: words.copy() for name in names})
        core.weights_from_host(names)


def current_seed(core: SessionCore) -> int:
    """Return the seed that would resume the sequence from here."""
    low, high = core.weights_to_host([SEED_NAME])[SEED_NAME].tolist()
    return high << 32 | low

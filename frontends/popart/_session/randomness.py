"""The host's side of a session's random seed and of the state that drives stochastic rounding."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from ipusim.errors import popart_runtime_error
from popart.devices import DeviceInfo
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME, SEED_NAME
from poprep.session import SessionCore
from poprep.session.seeds import current_seed, restart_seeds, seed_words

_log = logging.getLogger("popart.session")

_STATE_WORDS_PER_WORKER = 2 * 4


class Randomness:
    """A session's seed and rounding state, as PopART's API shows them."""

    def __init__(self, core: SessionCore, device: DeviceInfo) -> None:
        self._core = core
        replicas = len(core.distribution.visible)
        tiles = max(device.numIpus // replicas, 1) * device.tilesPerIPU
        self._state_size = replicas * tiles * device.numWorkerContexts * _STATE_WORDS_PER_WORKER
        self._state: np.ndarray | None = None
        self.has_seed = SEED_NAME in core.host

    def set_seed(self, seed: int) -> None:
        """Restart the random sequence from a 64-bit seed."""
        seed_words(seed)  # A seed out of range is refused even where it has no use.
        if not self.has_seed:
            _log.warning("Trying to set the random seed, but this session has no random behaviour. Doing nothing.")
        restart_seeds(self._core, seed)

    def seed(self) -> int:
        """Return the seed that would resume the sequence from here."""
        if not self.has_seed:
            _log.warning("Trying to get the random seed, but this session has no random behaviour. Returning 0.")
            return 0
        return current_seed(self._core)

    def state(self) -> list[int]:
        """Return a state of an IPU's size. Its first two words drive rounding; the rest are as they were set."""
        words = np.zeros(self._state_size, np.uint32) if self._state is None else self._state
        if ROUNDING_STATE_NAME in self._core.host:
            words[:2] = self._core.weights_to_host([ROUNDING_STATE_NAME])[ROUNDING_STATE_NAME]
        return words.tolist()

    def set_state(self, words: Sequence[int]) -> None:
        """Restore what `state` returned."""
        if len(words) != self._state_size:
            raise popart_runtime_error(
                f"Devicex::setRngStateValue received rngState of size {len(words)}; was expecting size "
                f"{self._state_size}. Pass a state from getRNGState on a device of the same size."
            )
        self._state = np.array(words, np.uint32)
        if ROUNDING_STATE_NAME in self._core.host:
            self._core.host[ROUNDING_STATE_NAME] = self._state[:2].copy()
            self._core.weights_from_host([ROUNDING_STATE_NAME])

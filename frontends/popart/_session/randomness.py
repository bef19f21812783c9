"""The host's side of a session's random seed and of the state that drives stochastic rounding."""

from __future__ import annotations

import logging
import operator
import time
from collections.abc import Sequence

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from popart.devices import DeviceInfo
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME, SEED_NAME
from poprep.job.agreement import exchange
from poprep.session import SessionCore

_log = logging.getLogger("popart.session")

_STATE_WORDS_PER_WORKER = 2 * 4


class Randomness:
    """A session's seed and rounding state, as PopART's API shows them."""

    def __init__(self, core: SessionCore, device: DeviceInfo, seed: np.ndarray | None = None) -> None:
        """The seed starts as rank 0's `seed`, or else from its clock."""
        self._core = core
        replicas = len(core.distribution.visible)
        tiles = max(device.numIpus // replicas, 1) * device.tilesPerIPU
        self._state_size = replicas * tiles * device.numWorkerContexts * _STATE_WORDS_PER_WORKER
        self._state: np.ndarray | None = None
        self.has_seed = SEED_NAME in core.host
        if self.has_seed:
            words = _words(time.time_ns()) if seed is None else seed
            core.host[SEED_NAME] = np.array(exchange(core.distribution, words.tolist())[0], np.uint32)

    def restart(self) -> None:
        """Send the host's seed, from which the rounding state starts too."""
        host = self._core.host
        if ROUNDING_STATE_NAME in host:
            host[ROUNDING_STATE_NAME] = host[SEED_NAME]
        if names := [name for name in (SEED_NAME, ROUNDING_STATE_NAME) if name in host]:
            self._core.weights_from_host(names)

    def set_seed(self, seed: int) -> None:
        """Restart the random sequence from a 64-bit seed."""
        if not 0 <= operator.index(seed) < 2**64:
            raise popart_exception(f"A random seed must lie between 0 and 2**64 - 1, but it is {seed}.")
        if not self.has_seed:
            _log.warning("Trying to set the random seed, but this session has no random behaviour. Doing nothing.")
            return
        self._core.host[SEED_NAME] = _words(seed)
        self.restart()

    def seed(self) -> int:
        """Return the seed that would resume the sequence from here."""
        if not self.has_seed:
            _log.warning("Trying to get the random seed, but this session has no random behaviour. Returning 0.")
            return 0
        low, high = self._read(SEED_NAME).tolist()
        return high << 32 | low

    def state(self) -> list[int]:
        """Return a state of an IPU's size. Its first two words drive rounding; the rest are as they were set."""
        words = np.zeros(self._state_size, np.uint32) if self._state is None else self._state
        if ROUNDING_STATE_NAME in self._core.host:
            words[:2] = self._read(ROUNDING_STATE_NAME)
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

    def _read(self, name: str) -> np.ndarray:
        return self._core.weights_to_host([name])[name]


def _words(seed: int) -> np.ndarray:
    return np.array([int(seed) & 0xFFFFFFFF, int(seed) >> 32], np.uint32)

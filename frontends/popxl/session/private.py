"""`Session._pb_session`: the PopART session behind an upstream PopXL one, as far as programs use it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from poprep.compiler.training.seeds import ROUNDING_STATE_NAME
from poprep.reports.review import usual_report
from popxl.random_seed import uint64_to_two_uint32

if TYPE_CHECKING:
    from popxl.session.session import Session


class PrivateSession:
    """Offers the methods of `popart.InferenceSession` that PopXL programs call."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def writeWeights(self, weights: Any) -> None:
        """Replace the host's copies with those in a `popart.PyWeightsIO`."""
        main = self._session.ir.main_graph
        self._session._variables.write({main.get_tensor(id): data for id, data in weights._weights.items()}, send=False)

    def weightsFromHost(self) -> None:
        self._session.weights_from_host()

    def weightsToHost(self) -> None:
        self._session.weights_to_host()

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        return str(usual_report(self._session.__poprep_session__()))

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """False says that another session has used the device, so the variables must be sent again."""
        self._session._weights.is_attached &= isLoaded

    def setRandomSeed(self, seedValue: int) -> None:
        """Seed stochastic rounding. PopXL's random ops take their seeds as tensors."""
        core = self._session._core
        if ROUNDING_STATE_NAME in core.host:
            core.host[ROUNDING_STATE_NAME][...] = uint64_to_two_uint32(seedValue)[::-1]
            if self._session._is_loaded:
                core.weights_from_host([ROUNDING_STATE_NAME])

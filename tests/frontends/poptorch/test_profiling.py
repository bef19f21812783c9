"""PopTorch's trace points."""

import poptorch
import pva
from tests.frontends.sdk.test_traces import traces  # noqa: F401


def test_a_channel_writes_into_the_trace(traces):  # noqa: F811
    class Loader:
        def load(self):
            return 7

    loader = Loader()
    with poptorch.profiling.Channel("data").instrument(loader, "load").tracepoint("epoch"):
        assert loader.load() == 7
    (epoch,) = pva.openTrace(*traces.iterdir()).processes[0].threads[0].events
    assert [(event.channel, event.label) for event in (epoch, *epoch.children())] == [
        ("data", "epoch"),
        ("data", "load"),
    ]

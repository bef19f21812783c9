import pytest

import popxl


@pytest.fixture
def ir(request):
    """An Ir whose main graph is current. It has as many replicas as the test module's REPLICAS, or one."""
    made = popxl.Ir(getattr(request.module, "REPLICAS", 1))
    with made.main_graph:
        yield made

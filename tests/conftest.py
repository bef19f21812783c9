import zlib

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("poprep", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("poprep")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run each file's first test, and a fixed eighth of the rest")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        firsts = {item.path: item for item in reversed(items)}
        kept = {item for item in items if item is firsts[item.path] or zlib.crc32(item.nodeid.encode()) % 8 == 0}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]

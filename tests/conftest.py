import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("poprep", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("poprep")


@pytest.fixture
def rng():
    return np.random.default_rng(0)

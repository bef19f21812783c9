"""Full sizes for measuring, and tiny ones for checking that a benchmark still runs.

An environment variable chooses, so that workers and ranks make the same choice as the process that starts them.
"""

import os

TINY_VARIABLE = "BENCHMARKS_TINY"


def is_tiny():
    return os.environ.get(TINY_VARIABLE) == "1"


def sized(full, tiny):
    return tiny if is_tiny() else full


def cases(items):
    """Return all items, or in a tiny run only the first."""
    return list(items)[: sized(None, 1)]

import tracemalloc

import numpy as np
import pytest

from ipusim.kernels.formulas import Lanes, assign, evaluate
from ipusim.kernels.routines import Routine
from tests.running import assert_same_bits


def mixed(x, y):
    early = evaluate(Lanes.__mul__, x, np.arange(x.shape[1], dtype=np.float32))
    later = evaluate(Lanes.__add__, evaluate(Lanes.__neg__, early[::-1]), y)
    assign(later[1], 7)
    return evaluate(Lanes.__sub__, later, early).reshape(-1), y, later


def test_a_routine_replays_its_function_on_new_data(rng):
    routine = Routine(mixed, [(3, 50), (3, 1)])
    inputs = [[rng.standard_normal(shape, np.float32) for shape in [(3, 50), (3, 1)]] for _ in range(2)]
    inputs[1][0] = np.asfortranarray(inputs[1][0])
    for arguments, results in [(arguments, routine(arguments)) for arguments in inputs]:
        for result, expected in zip(results, mixed(*arguments), strict=True):
            assert_same_bits(result, expected)


def test_dead_temporaries_give_up_their_memory():
    def halved_often(x):
        for _ in range(20):
            x = evaluate(Lanes.__mul__, x, np.array(0.5, np.float32))
        return [x]

    routine, x = Routine(halved_often, [(100_000,)]), np.ones(100_000, np.float32)
    tracemalloc.start()
    (y,), (_, peak) = routine([x]), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same_bits(y, x / 2**20)
    assert peak < 4 * x.nbytes


def test_a_result_that_no_kernel_wrote_is_refused():
    with pytest.raises(AssertionError, match="Only kernels write"):
        Routine(lambda x: [x.copy()], [(4,)])


@pytest.mark.parametrize(("shares", "threads"), [(4, "1"), (2, "2"), (3, "9"), (9, "9")])
def test_threads_that_share_a_replay_wait_for_each_other(shares, threads, monkeypatch, rng):
    def mirrored_often(x):
        for _ in range(50):  # Each share reads what the others have just written.
            x = evaluate(Lanes.__sub__, evaluate(Lanes.sigmoid, x[::-1]), x)
        return [x]

    monkeypatch.setenv("POPREP_THREADS", threads)
    x = rng.standard_normal((180, 300), np.float32)
    routine, (expected,) = Routine(mirrored_often, [x.shape], shares), mirrored_often(x)
    for _ in range(20):
        assert_same_bits(routine([x])[0], expected)

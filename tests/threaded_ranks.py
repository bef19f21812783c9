"""Ranks as threads of this process: quick enough for property tests. `tests/mpi` covers the real transport."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor


class ThreadTransport:
    def __init__(self, rank, size, pipes):
        self.rank, self.size, self.pipes = rank, size, pipes

    def exchange(self, sends, receives, label):
        for peer, arrays in sends.items():
            for array in arrays:
                assert array.flags.c_contiguous
                self.pipes[self.rank, peer].put((label, array.copy()))
        for peer, arrays in receives.items():
            for array in arrays:
                sent_label, sent = self.pipes[peer, self.rank].get(timeout=20)
                assert (sent_label, sent.dtype, sent.size) == (label, array.dtype, array.size)
                array[...] = sent.reshape(array.shape)


def on_threaded_ranks(function, ranks):
    """Return `function(transport)` of each rank."""
    pipes = {pair: queue.SimpleQueue() for pair in itertools.permutations(range(ranks), 2)}
    errors = []

    def run(rank):
        try:
            return function(ThreadTransport(rank, ranks, pipes))
        except BaseException as error:
            errors.append(error)
            for pipe in pipes.values():  # Whoever waits for this rank then fails at once.
                pipe.put(None)

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    if errors:
        raise errors[0]
    assert all(pipe.empty() for pipe in pipes.values())
    return results

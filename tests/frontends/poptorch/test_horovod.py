"""`horovod.torch`, alone and under both launchers. The jobs run this file as their program."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import horovod.torch as hvd
import popart
import poptorch


def values(rank, length):
    rng = np.random.default_rng(rank)
    return torch.from_numpy((rng.standard_normal(length) * 10.0 ** rng.integers(-3, 3, length)).astype(np.float32))


def check_sums_follow_the_tree(rank):
    for length in (0, 50, 20_000):  # The last takes two rounds of messages.
        a, b, c = (values(peer, length) for peer in range(3))
        own = values(rank, length)
        assert not length or not torch.equal((a + b) + c, a + (b + c))
        assert torch.equal(hvd.allreduce(own, op=hvd.Sum), (a + b) + c)
        assert hvd.allreduce(own).numpy().tobytes() == (((a + b) + c).numpy() / 3).tobytes()
        assert torch.equal(own, values(rank, length))
    narrow = torch.tensor([256, 1, 1][rank], dtype=torch.bfloat16)  # Each 1 alone would be rounded away.
    totals = hvd.grouped_allreduce([narrow, torch.tensor([rank])], average=False)
    assert [(x.tolist(), x.dtype) for x in totals] == [(258, torch.bfloat16), ([3], torch.int64)]
    own = torch.tensor(rank + 2.0)
    assert [hvd.allreduce(own, op=op).item() for op in (hvd.Min, hvd.Max, hvd.Product)] == [2, 4, 24]
    assert hvd.allreduce(torch.tensor(rank * rank)).item() == 1
    assert hvd.allreduce_(own, prescale_factor=2, postscale_factor=5) is own and own.item() == 30


def check_copies(rank):
    assert hvd.allgather(torch.full((rank, 2), rank)).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert hvd.allgather(torch.tensor(rank == 1)).tolist() == [False, True, False]
    own = torch.arange(4).reshape(2, 2).T + rank
    assert hvd.broadcast(own, 2).tolist() == [[2, 4], [3, 5]] and own[0, 0] == rank
    assert hvd.broadcast_(own, 1) is own and own.tolist() == [[1, 3], [2, 4]]
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    assert hvd.broadcast_object({"seed": rank}, 1) == {"seed": 1}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rank + 1)
    hvd.broadcast_optimizer_state(optimizer, 2)
    assert optimizer.param_groups[0]["lr"] == 3


def check_parameters_reach_a_compiled_model(rank):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 1)
    compiled = poptorch.inferenceModel(model)
    assert compiled(torch.ones(1, 1)).item() == 1
    if rank == 1:
        torch.nn.init.constant_(model.weight, 2)
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    assert compiled(torch.ones(1, 1)).item() == 2
    torch.nn.init.constant_(model.weight, rank + 1)
    hvd.broadcast_parameters(model.named_parameters(), root_rank=2)
    assert model.weight.item() == 3


def check_gradients(rank):
    x = torch.ones(1, requires_grad=True)
    results = [hvd.allreduce(x, op=hvd.Sum), hvd.allgather(x) * torch.tensor([1, 10, 100]), hvd.broadcast(x, 1)]
    gradients = [torch.autograd.grad(y.sum() * (rank + 1), x)[0].item() for y in results]
    assert gradients == [6, 2 * 10**rank, 2 * (rank == 1)]


def check_mismatches(rank):
    x = torch.ones(2)
    for call, message in [
        (lambda: hvd.allgather(x) if rank else hvd.barrier(), r"rank 0: hvd.barrier\(\) at .*test_horovod.py:\d+"),
        (lambda: hvd.allreduce(x[: 1 + (rank == 2)]), r"(?s)tensor 0 differs.*rank 2: torch.float32\[2\]"),
        (lambda: hvd.allreduce(x, average=rank == 0), r"(?s)operation differs.*rank 1, 2: Sum"),
        (lambda: hvd.broadcast(x, rank), "root_rank differs"),
        (lambda: hvd.broadcast_parameters({f"w{rank}": x}, 0), "w0 differs"),
    ]:
        with pytest.raises(popart.popart_runtime_error, match=message):
            call()


@pytest.mark.parametrize("launcher", ["poprun", pytest.param("mpirun", marks=pytest.mark.slow)])
def test_three_ranks(launcher):
    from tests.jobs import launcher_words, run

    done = run([*launcher_words(launcher, ranks=3, replicas=3), sys.executable, Path(__file__)])
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"checked {rank} of 3, locally {rank} of 3" in done.stdout for rank in range(3))


def test_one_process_gets_copies_of_its_own_tensors():
    hvd.init()
    assert (hvd.is_initialized(), hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (True, 0, 1, 0, 1)
    x = values(0, 5)
    for result in (hvd.allreduce(x), hvd.allgather(x), hvd.broadcast(x, 0)):
        assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()
    assert torch.equal(hvd.allreduce(x, compression=hvd.Compression.fp16), x.half().float())
    hvd.shutdown()
    assert not hvd.is_initialized()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvd.allreduce(1.5), TypeError, "has type float"),
        (lambda: hvd.allreduce(torch.ones(1), average=True, op=hvd.Sum), ValueError, "Pass only one"),
        (lambda: hvd.broadcast(torch.ones(1), 1), ValueError, "ranks 0 to 0"),
        (lambda: hvd.init([0, 1]), NotImplementedError, "spans all ranks"),
        (lambda: hvd.DistributedOptimizer, AttributeError, "install Horovod"),
    ],
)
def test_bad_calls_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


if __name__ == "__main__":
    hvd.init()
    check_sums_follow_the_tree(hvd.rank())
    check_copies(hvd.rank())
    check_parameters_reach_a_compiled_model(hvd.rank())
    check_gradients(hvd.rank())
    check_mismatches(hvd.rank())
    print(f"checked {hvd.rank()} of {hvd.size()}, locally {hvd.local_rank()} of {hvd.local_size()}")

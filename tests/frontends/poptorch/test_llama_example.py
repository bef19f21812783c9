"""examples/tensor_parallel_llama.py follows PyTorch, resumes with other ways, and has one digest on any ranks."""

import runpy

import pytest
import torch

import poprep
from poprep.testing import assert_same_on_ranks
from tests.sources import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def example():
    return runpy.run_path(str(ROOT / "examples/tensor_parallel_llama.py"))


def test_4_ways_then_2_then_1_give_the_weights_of_plain_pytorch(tmp_path):
    names, load = example(), []
    for ways, steps in ((4, 2), (2, 4), (1, 5)):
        file = str(tmp_path / f"{ways}.h5")
        names["main"](["--ways", str(ways), "--steps", str(steps), "--save", file, *load])
        load = ["--load", file]
    reference, _ = names["train_in_pytorch"](5)
    saved = poprep.read_checkpoint(file)
    for name, expected in reference.named_parameters():
        torch.testing.assert_close(torch.tensor(saved[name]), expected.detach(), rtol=0, atol=2e-4)


def digest():
    return example()["main"](["--steps", "2"])


def test_one_digest_on_1_2_and_4_ranks():
    assert_same_on_ranks(digest, (1, 2, 4), timeout=800)


def test_a_trace_gives_no_false_alarm():
    names = example()
    executor, _ = names["parallel_executor"](4)
    batch = names["batch_of"](0)
    with poprep.trace(executor) as trace:
        executor(batch)
    assert trace.findings() == []
    by_sequence = {}  # Two groups of four may draw the same one.
    for replica in range(64):
        by_sequence.setdefault(tuple(batch[replica // 4].tolist()), []).append(replica)
    assert trace.groups("llama.model.layers.1") == list(by_sequence.values())

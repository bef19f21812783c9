"""examples/finetune_gpt2.py learns, and resumes exactly on another number of ranks."""

import re
import runpy
import sys

import pytest
import torch
import transformers as hf

from poprep.testing import run_on_ranks
from tests.sources import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def finetune(*arguments):
    sys.argv = ["finetune_gpt2.py", *map(str, arguments)]
    runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"), run_name="__main__")


def test_a_small_model_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained(tmp_path / "small")
    hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "small")
    common = ["--model", tmp_path / "small", "--replicas", 2, "--length", 8]
    run_on_ranks(finetune, 2, *common, "--folder", tmp_path / "resumed", "--steps", 2, timeout=800)
    for name in ("resumed", "steady"):
        finetune(*common, "--folder", tmp_path / name, "--steps", 4)
    resumed, steady, start = (
        hf.GPT2LMHeadModel.from_pretrained(tmp_path / name).lm_head.weight
        for name in ("resumed/model", "steady/model", "small")
    )
    assert torch.equal(resumed, steady) and not torch.equal(steady, start)


def test_distilgpt2_learns_a_sentence_under_mpirun(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("Purple tractors debate the tide at noon.")
    arguments = [text, "--folder", tmp_path, "--replicas", 2, "--length", 8, "--steps", 4, "--rate", 5e-4]
    run_on_ranks(finetune, 2, *arguments, timeout=800)
    first, *_, last = map(float, re.findall(r"loss=([\d.]+)", capsys.readouterr().err))
    assert last < first / 2

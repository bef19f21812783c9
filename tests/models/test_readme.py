"""The README's PyTorch sample, which downloads distilgpt2."""

import re
import subprocess
import sys

import pytest

from tests.sources import ROOT


@pytest.mark.slow
def test_the_pytorch_sample_trains_and_saves(tmp_path):
    sample = re.search(r"```py\n(import poptorch.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[
        1
    ]
    output = subprocess.run([sys.executable, "-c", sample], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    first, second = map(float, re.findall(r"tensor\(([\d.]+)", output.stdout))
    assert second < first
    assert (tmp_path / "tuned" / "model.safetensors").exists()

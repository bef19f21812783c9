"""The example that fine-tunes pretrained BERT, with one layer and fewer replicas."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = [sys.executable, Path(__file__).parents[2] / "examples" / "finetune_bert.py", "--layers=1", "--replicas=16"]


def losses_and_digest(*command):
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [float(text) for text in re.findall(r"loss (\S+)", output)], re.findall(r"digest: (\w+)", output)


@pytest.mark.slow
def test_it_follows_pytorch_with_the_same_weights_on_two_ranks():
    losses, digest = losses_and_digest(*EXAMPLE)
    assert len(set(losses)) == 3 and len(digest) == 1
    assert losses_and_digest("mpirun", "-n", "2", *EXAMPLE) == (losses, digest)
    np.testing.assert_allclose(losses, losses_and_digest(*EXAMPLE, "--pytorch")[0], rtol=1e-4)

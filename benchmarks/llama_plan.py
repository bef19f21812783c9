"""The time and memory that it takes to report on training Llama 2 70B, built by `transformers` on the meta device."""

import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.sizes import sized
from benchmarks.targets import report

TOKENS, REPLICAS, ACCUMULATION = sized(4096, 8), 64, 16


def plan():
    import torch
    import transformers

    import poprep
    import poptorch

    config = transformers.LlamaConfig(
        hidden_size=sized(8192, 64),
        intermediate_size=sized(28672, 64),
        num_hidden_layers=sized(80, 1),
        num_attention_heads=sized(64, 8),
        num_key_value_heads=8,
        vocab_size=sized(32000, 64),
        max_position_embeddings=TOKENS,
        use_cache=False,
    )
    options = poptorch.Options().replicationFactor(REPLICAS)
    options.Training.gradientAccumulation(ACCUMULATION)
    streamed = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding(True)
    options.TensorLocations.setWeightLocation(streamed).setOptimizerLocation(streamed)
    tokens = torch.zeros(REPLICAS * ACCUMULATION, TOKENS, dtype=torch.int64)
    with poprep.without_weights():
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config).half()
        model.activation_checkpointing_enable()
        step = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
        step.compile(input_ids=tokens, labels=tokens)
    figures = poprep.report(step, "bow-pod64")
    parameters = sum(weight.numel() for weight in model.parameters())
    # A weight takes part in one multiply-add for each token forwards, and in two backwards.
    assert figures.flops[0] > sized(6, 4) * parameters * TOKENS * ACCUMULATION
    print(f"{parameters:,} parameters, a peak of {figures.peak_bytes[0] / 2**30:.0f} GiB on an IPU")
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]  # ru_maxrss is inherited.
    report("peak memory", int(kilobytes) * 1024 / 1e9, at_most=3, unit="GB")


def main():
    """A new process makes the report, so that its imports count and other sections' memory does not."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "from benchmarks.llama_plan import plan; plan()"], check=True)
    report("time from the start of the process", time.perf_counter() - start, at_most=120, unit="s")

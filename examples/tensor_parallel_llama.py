"""Train a small Llama from `transformers` on 64 replicas: 4-way tensor parallel by 16-way data parallel.

Each run of 4 neighbouring replicas holds one model, cut along its attention heads and hidden units, and reads one
sequence. Adam's state is sharded over the replicas that hold the same values.

pip install -e ".[models]"
python examples/tensor_parallel_llama.py --check                 # compare each step's loss with plain PyTorch's
mpirun -n 4 python examples/tensor_parallel_llama.py             # the same digest on 4 ranks
python examples/tensor_parallel_llama.py --steps 10 --save a.h5
python examples/tensor_parallel_llama.py --load a.h5 --ways 2    # go on from step 10 with 2-way tensor parallelism
"""

import argparse
import hashlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import poprep
import poptorch
from poptorch import CommGroupType, VariableRetrievalMode, collectives

DATA_PARALLEL, LENGTH, VOCABULARY, RATE, MAX_NORM = 16, 12, 32, 0.01, 1.0
CUT_AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Llama(torch.nn.Module):
    """Returns only the loss, so that the logits stay on the device."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))

    def forward(self, tokens):
        return self.llama(tokens, labels=tokens, use_cache=False).loss


def cut(model, ways):
    """Give each projection's weight a first axis of `ways` parts, and return the axis that was cut, by name."""
    group, axes = collectives.Group(ways), {}
    for name, module in model.named_modules():
        kind = name.rpartition(".")[2]
        if kind in CUT_AXES:
            module.weight = torch.nn.Parameter(torch.stack(module.weight.detach().chunk(ways, CUT_AXES[kind])))
            axes[f"{name}.weight"] = CUT_AXES[kind]
        if kind in ("input_layernorm", "post_attention_layernorm"):
            module.register_forward_hook(lambda module, args, y: collectives.copy_to_group(y, group))
        if kind in ("o_proj", "down_proj"):
            module.register_forward_hook(lambda module, args, y: collectives.reduce_from_group(y, group))
    return axes


def parallel_executor(ways):
    model = Llama()
    axes = cut(model, ways)
    options = poptorch.Options().replicationFactor(ways * DATA_PARALLEL)
    options.inputReplicaGrouping(ways, CommGroupType.Consecutive)
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(64)
    options.TensorLocations.setOptimizerLocation(sharded)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=RATE, max_grad_norm=MAX_NORM)
    executor = poptorch.trainingModel(model, options, optimizer)
    for name in axes:  # The 16 replicas that lie `ways` apart hold the same part.
        executor.per_replica_params[name] = CommGroupType.Orthogonal, DATA_PARALLEL, VariableRetrievalMode.OnePerGroup
    executor.compile(batch_of(0))
    return executor, axes


def batch_of(step):
    """Each sequence counts in steps of 1, 2 or 3. The data follows from the step, so every rank has the same."""
    generator = torch.Generator().manual_seed(step)
    start, stride = (torch.randint(n, (DATA_PARALLEL, 1), generator=generator) for n in (VOCABULARY, 3))
    return (start + (stride + 1) * torch.arange(LENGTH)) % VOCABULARY


def train_in_pytorch(steps):
    """Return the uncut model after this many steps, and each step's loss."""
    model, losses = Llama(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := model(batch_of(step))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ways", type=int, choices=(1, 2, 4), default=4, help="how many replicas share one model")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--load", help="a checkpoint to go on from, which may have other ways")
    parser.add_argument("--save", help="where to write a checkpoint at the end")
    parser.add_argument("--check", action="store_true", help="train the uncut model in plain PyTorch too")
    args = parser.parse_args(arguments)

    executor, axes = parallel_executor(args.ways)
    done = poprep.load_checkpoint(executor, args.load, regroup=axes)["step"] if args.load else 0
    expected = train_in_pytorch(args.steps)[1] if args.check else None
    for step in range(done, args.steps):
        loss = executor(batch_of(step)).mean().item()
        if poprep.rank() == 0:
            print(f"step {step + 1:3}: loss {loss:.5f}" + (f", PyTorch {expected[step]:.5f}" if expected else ""))
    if args.save:
        poprep.save_checkpoint(executor, args.save, {"step": max(done, args.steps)})
    digest = hashlib.sha256(b"".join(x.detach().numpy().tobytes() for x in executor.parameters())).hexdigest()[:16]
    if poprep.rank() == 0:
        print(f"weights {digest}")
    executor.destroy()
    return digest


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2 on a text with PopTorch. Run it again to go on from its last checkpoint.

pip install -e ".[models]"
python examples/finetune_gpt2.py                        # downloads distilbert/distilgpt2 (350 MB) once
mpirun -n 2 python examples/finetune_gpt2.py book.txt   # your own text, with the replicas spread over 2 ranks
"""

import argparse
import itertools
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import poprep
import poptorch

MANUAL = Path(__file__).parent.parent / "docs" / "poptorch.md"


class NextTokenLoss(torch.nn.Module):
    """Returns only the loss, so that the logits stay on the device."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=MANUAL, help="a UTF-8 file; by default poprep's manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--folder", type=Path, default=Path("build/gpt2"), help="for checkpoints and the final model")
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--length", type=int, default=32, help="tokens for each replica in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1e-4)
    return parser.parse_args()


def main():
    args, is_first = parse_arguments(), poprep.rank() == 0
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < (needed := args.length + args.replicas - 1):
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, but this --length and --replicas need {needed}.")
    windows = tokens.unfold(0, args.length, 1)

    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    # With Adam's state the model is too large for one IPU. The IPU model has no limit.
    options = poptorch.Options().replicationFactor(args.replicas).useIpuModel(True).randomSeed(0)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=args.rate, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)
    loader = poptorch.DataLoader(options, windows, batch_size=1, shuffle=True)
    executor = poptorch.trainingModel(NextTokenLoss(model), options, optimizer)
    executor.compile(windows[: args.replicas])
    checkpoints = poprep.CheckpointManager(args.folder / "checkpoints", keep=1)
    extras = {"loader": loader, "scheduler": scheduler, "optimizer": optimizer, "random": poprep.host_random_state}
    done, _ = checkpoints.restore(executor, extras=extras) or (0, None)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # One epoch after the other.
    progress = tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, unit="step", disable=not is_first)
    for step, batch in zip(progress, batches):
        loss = executor(batch).mean().item()
        scheduler.step()
        executor.setOptimizer(optimizer)
        progress.set_postfix(loss=f"{loss:.4f}")
        if step % args.save_every == 0 or step == args.steps:
            checkpoints.save(executor, step, {"loss": loss}, extras=extras)

    executor.copyWeightsToHost()
    if is_first:
        model.save_pretrained(args.folder / "model")
        tokenizer.save_pretrained(args.folder / "model")
        print(f"The model is in {args.folder / 'model'}.")


if __name__ == "__main__":
    main()

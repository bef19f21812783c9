"""Fine-tune BERT-base on 256 replicas, with gradient accumulation and Lamb, whose state is sharded over all of them.

pip install -e ".[models]"
python examples/finetune_bert.py                # downloads google-bert/bert-base-uncased (440 MB) once
mpirun -n 2 python examples/finetune_bert.py    # the same digest on 2 ranks
python examples/finetune_bert.py --pytorch      # the same losses from plain PyTorch, on the whole batch
"""

import argparse
import hashlib
import itertools

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poprep
import poptorch

REPOSITORY = "google-bert/bert-base-uncased"
LENGTH, ACCUMULATION = 8, 2
THINGS = ["film", "book", "meal", "hotel", "concert", "flight", "course", "garden"]
DEGREES = ["rather", "very", "simply", "truly"]
OPINIONS = [
    ["dull", "awful", "boring", "poor", "dreadful", "tedious", "nasty", "weak"],
    ["good", "lovely", "superb", "fine", "wonderful", "pleasant", "great", "charming"],
]


def reviews(count):
    """Return the tokens and labels of short made-up reviews."""
    rows = itertools.product(THINGS, DEGREES, zip(*OPINIONS), (0, 1))
    texts, labels = zip(*[(f"the {x} was {very} {words[label]}", label) for x, very, words, label in rows][:count])
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    batch = tokenizer(list(texts), padding="max_length", max_length=LENGTH, return_tensors="pt")
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": torch.tensor(labels)}


def on_replicas(model, optimizer, replicas):
    options = poptorch.Options().replicationFactor(replicas).useIpuModel(True)
    options.Training.gradientAccumulation(ACCUMULATION)
    options.outputMode(poptorch.OutputMode.All)
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useReplicatedTensorSharding(True))
    trainer = poptorch.trainingModel(model, options, optimizer)
    return lambda batch: trainer(**batch).loss.mean()


def in_pytorch(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=256, choices=[2**n for n in range(9)])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12, choices=range(1, 13), help="use only the first ones")
    parser.add_argument("--pytorch", action="store_true", help="train without poprep, to compare the losses")
    args = parser.parse_args()

    torch.manual_seed(0)  # Every rank must start the new classifier with the same weights.
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # PyTorch would draw other masks.
    model = AutoModelForSequenceClassification.from_pretrained(REPOSITORY, num_hidden_layers=args.layers, **no_dropout)
    optimizer = poptorch.optim.LAMB(model.train().parameters(), lr=2e-3, eps=1e-6)
    step = in_pytorch(model, optimizer) if args.pytorch else on_replicas(model, optimizer, args.replicas)
    batch = reviews(args.replicas * ACCUMULATION)
    for number in range(args.steps):
        loss = step(batch)
        if poprep.rank() == 0:
            print(f"step {number + 1}: loss {loss:.6f}", flush=True)
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.numpy())
    if poprep.rank() == 0:
        print("weights digest:", digest.hexdigest()[:16])


if __name__ == "__main__":
    main()

"""A traced training step of distilgpt2 on 16 replicas, against a plain one."""

from benchmarks.sizes import sized
from benchmarks.targets import report
from benchmarks.worker import Contender, measure


def main():
    sizes = {"replicas": sized(16, 2), "micro_batch": 1, "optimizer": "adam", "learning_rate": 1e-4}
    contenders = {form: Contender("transformers", "mlp", {"form": form}, sizes) for form in ("poptorch", "traced")}
    plain, traced = measure(contenders, rounds=3).values()
    assert plain.losses == traced.losses
    print(f"  a plain step: {plain.seconds:.2f} s, {plain.megabytes:.0f} MB")
    report("a traced step's time", traced.seconds / plain.seconds, at_most=3)
    report("a traced step's memory", traced.megabytes / plain.megabytes, at_most=1.5)

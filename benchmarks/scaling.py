"""How poprep's step time follows replicas, ranks, threads and precision."""

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.worker import Contender, measure

ROUNDS = 6


def main():
    for engine in cases(["popart", "popxl"]):
        for workload in cases(["mlp", "transformer", "convolutions"]):
            contenders = {
                "base": Contender(engine, workload, threads=2),
                "ranks": Contender(engine, workload, ranks=2, threads=1),
                "half": Contender(engine, workload, {"dtype": "float16"}, threads=2),
            }
            if workload == "mlp":
                contenders["tenfold"] = Contender(engine, workload, sizes={"replicas": 2560}, threads=2)
            results = measure(contenders, ROUNDS)
            ratio = {name: result.seconds / results["base"].seconds for name, result in results.items()}
            report(f"{engine}, {workload}: 2 ranks against 2 threads", ratio["ranks"], at_least=0.85, at_most=1.15)
            report(f"{engine}, {workload}: float16 against float32", ratio["half"], at_most=2)
            if "tenfold" in ratio:
                report(f"{engine}, {workload}: 2,560 replicas against 256", ratio["tenfold"], at_most=11)
        alone = {"replicas": 1, "micro_batch": 512}
        one, two = measure({n: Contender(engine, "wide", sizes=alone, threads=n) for n in (1, 2)}, ROUNDS).values()
        report(
            f"{engine}, one replica of the 67 MB MLP: speed-up of 2 threads", one.seconds / two.seconds, at_least=1.5
        )

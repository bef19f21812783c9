"""One poprun job: a linear model in PopXL, where each instance draws the data of its own replicas.

poprun --num-instances 2 --num-replicas 8 python examples/poprun_job.py
"""

import argparse

import numpy as np

import popdist
import popxl
from popxl import ops

FEATURES, MICRO_BATCH, LEARNING_RATE = 4, 16, 0.2
TRUE_WEIGHTS = np.float32([[1], [-2], [3], [0.5]])


def build():
    ir = popxl.Ir(replication="popdist")
    with ir.main_graph, popxl.in_sequence():
        inputs = popxl.h2d_stream((MICRO_BATCH, FEATURES), popxl.float32, name="inputs")
        targets = popxl.h2d_stream((MICRO_BATCH, 1), popxl.float32, name="targets")
        losses = popxl.d2h_stream((), popxl.float32, name="losses")
        weights = popxl.variable(np.zeros((FEATURES, 1), np.float32), name="weights")
        x = ops.host_load(inputs)
        error = x @ weights - ops.host_load(targets)
        ops.host_store(losses, ops.mean(error * error))
        # The mean is over all replicas of all instances, so their weights stay equal.
        gradient = ops.collectives.replicated_all_reduce(x.T @ error * (2 / MICRO_BATCH), op="mean")
        ops.scaled_add_(weights, gradient, b=-LEARNING_RATE)
    return ir, inputs, targets, losses, weights


def own_batches(steps):
    """Each replica has its own stream of data, so the result does not depend on the number of instances."""
    first = popdist.getReplicaIndexOffset()
    generators = [np.random.default_rng(first + index) for index in range(popdist.getNumLocalReplicas())]
    for _ in range(steps):
        x = np.stack([generator.standard_normal((MICRO_BATCH, FEATURES), np.float32) for generator in generators])
        x = x if len(x) > 1 else x[0]  # PopXL has no replica axis for a single replica.
        yield x, x @ TRUE_WEIGHTS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    popdist.init()
    ir, inputs, targets, losses, weights = build()
    with popxl.Session(ir, "ipu_hw") as session:
        for step, (x, y) in enumerate(own_batches(steps)):
            loss = session.run({inputs: x, targets: y})[losses].mean()
            if step % 10 == 0:
                print(f"step {step}: loss {loss:.6f} on instance {popdist.getInstanceIndex()}")
        popdist.execute_on_instances({0}, lambda: print("weights:", session.get_tensor_data(weights).ravel()))


if __name__ == "__main__":
    main()

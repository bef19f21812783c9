"""An MLP trained on scikit-learn's digits by 256 replicas: 4-way tensor parallel by 64-way data parallel.

Each run of 4 neighbouring replicas holds one model, cut along its hidden units, and sees one micro-batch. The 64
replicas that hold the same cut, 4 apart, share its gradient, and each keeps 1/64 of its weights and of Adam's state.

python examples/tensor_parallel.py              # one process
mpirun -n 2 python examples/tensor_parallel.py  # the same bits on 2 ranks
"""

import argparse
import hashlib

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import poprep
import popxl
from popxl import ops

TENSOR_PARALLEL, DATA_PARALLEL = 4, 64
MICRO_BATCH, PIXELS, HIDDEN, CLASSES = 2, 64, 128, 10


def partial_logits(x, w1, b1, w2):
    """What one replica's hidden units add to the logits."""
    return ops.relu(x @ w1 + b1) @ w2


def adam_step(weight, gradient, group, name):
    """Update one shard of a weight, with state that is sharded in the same way."""
    zeros = np.zeros((group.num_groups, *weight.meta_shape), np.float32)
    _, m = popxl.replica_sharded_variable(zeros, name=f"{name}.m", replica_grouping=group)
    _, v = popxl.replica_sharded_variable(zeros, name=f"{name}.v", replica_grouping=group)
    step = popxl.variable(0.0, name=f"{name}.step")
    ops.var_updates.accumulate_moving_average_(m, gradient, 0.9)
    ops.var_updates.accumulate_moving_average_square_(v, gradient, 0.999)
    ops.scaled_add_(weight, ops.var_updates.adam_updater(m, v, time_step=step, beta1=0.9, beta2=0.999), b=-0.01)


def build(initial):
    """`initial` has each weight with a first axis for its 4 cuts."""
    ir = popxl.Ir(replication=TENSOR_PARALLEL * DATA_PARALLEL)
    one_model = ir.replica_grouping(stride=1, group_size=TENSOR_PARALLEL)
    one_cut = one_model.transpose()
    with ir.main_graph, popxl.in_sequence():
        images = popxl.h2d_stream((MICRO_BATCH, PIXELS), popxl.float32, "images")
        labels = popxl.h2d_stream((MICRO_BATCH,), popxl.int32, "labels")
        losses = popxl.d2h_stream((), popxl.float32, "losses")
        variables, shards = {}, {}
        for name, value in initial.items():
            variables[name], shards[name] = popxl.replica_sharded_variable(value, name=name, replica_grouping=one_cut)

        weights = [ops.collectives.replicated_all_gather(shard, group=one_cut) for shard in shards.values()]
        x = ops.host_load(images)
        forward = ir.create_graph(partial_logits, x, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])

        call = ops.call_with_info(forward, x, *weights)
        logits = ops.collectives.replicated_all_reduce(call.outputs[0], group=one_model)
        loss, d_logits = ops.nll_loss_with_softmax_grad(ops.softmax(logits, axis=1), ops.host_load(labels))
        ops.host_store(losses, loss)

        gradients = ops.call(backward.graph, d_logits, inputs_dict=backward.inputs_dict(call))
        for (name, shard), gradient in zip(shards.items(), gradients):
            mean = ops.collectives.replicated_reduce_scatter(
                gradient, "mean", one_cut, configure_output_for_replicated_tensor_sharding=True
            )
            adam_step(shard, mean, one_cut, name)
    return ir, variables, images, labels, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(digits.data / 16, digits.target, random_state=0)
    rng, cut = np.random.default_rng(0), HIDDEN // TENSOR_PARALLEL
    initial = {
        "w1": rng.normal(0, PIXELS**-0.5, (TENSOR_PARALLEL, PIXELS, cut)),
        "b1": np.zeros((TENSOR_PARALLEL, cut)),
        "w2": rng.normal(0, HIDDEN**-0.5, (TENSOR_PARALLEL, cut, CLASSES)),
    }
    ir, variables, images, labels, losses = build(initial)

    with popxl.Session(ir, "ipu_hw") as session:
        for step in range(steps):
            batch = rng.integers(len(x_train), size=(DATA_PARALLEL, MICRO_BATCH)).repeat(TENSOR_PARALLEL, axis=0)
            loss = session.run({images: x_train[batch], labels: y_train[batch]})[losses].mean()
            if step % 20 == 0 and poprep.rank() == 0:
                print(f"step {step:3}: loss {loss:.4f}")

    w1, b1, w2 = (session.get_tensor_data(variable) for variable in variables.values())
    logits = (np.maximum(x_test @ w1 + b1[:, None], 0) @ w2).sum(axis=0)
    digest = hashlib.sha256(b"".join(w.tobytes() for w in (w1, b1, w2))).hexdigest()[:16]
    if poprep.rank() == 0:
        print(f"test accuracy {np.mean(logits.argmax(axis=1) == y_test):.3f}, weights {digest}")


if __name__ == "__main__":
    main()

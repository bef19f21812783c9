"""poprep, through PopXL."""

import math

import numpy as np

import popxl
from benchmarks.workloads import ADAM
from popxl import ops
from popxl.ops import collectives, var_updates


class Layers:
    add, relu, gelu, mean = map(staticmethod, (ops.add, ops.relu, ops.gelu, ops.mean))

    def linear(self, x, w, b):
        return x @ w + b

    def layer_norm(self, x, gain, bias):
        return ops.layer_norm(x.reshape((math.prod(x.shape[:-1]), x.shape[-1])), gain, bias).reshape(x.shape)

    def attention(self, q, k, v, heads):
        batch, length, width = shape = q.shape
        q, k, v = (
            x.reshape((batch, length, heads, width // heads)).transpose(permutation)
            for x, permutation in ((q, (0, 2, 1, 3)), (k, (0, 2, 3, 1)), (v, (0, 2, 1, 3)))
        )
        return (ops.softmax(q @ k * (width // heads) ** -0.5, axis=3) @ v).transpose((0, 2, 1, 3)).reshape(shape)

    def conv(self, x, w, stride):
        return ops.conv(x, w, stride=(stride, stride), padding=(1, 1, 1, 1))

    def global_mean(self, x):
        return ops.mean(x, (2, 3))


def prepare(workload, dtype="float32", accumulation=1, sharded=False, streamed_rate=False):
    """With accumulation, each micro-batch repeats the same samples, so the losses stay comparable."""
    ir = popxl.Ir(replication=workload.replicas)
    ir.num_host_transfers = accumulation
    x, labels = workload.batch()
    host = {"x": x.astype(dtype), "labels": labels}
    if streamed_rate:
        host["rate"] = np.full(workload.replicas, workload.learning_rate, np.float32)

    def loss_of(x, labels, *weights):
        logits = workload.forward(Layers(), dict(zip(workload.weight_shapes, weights)), x)
        return ops.nll_loss(ops.softmax(logits, axis=1), labels)

    with ir.main_graph, popxl.in_sequence():
        streams = {name: popxl.h2d_stream(a.shape[1:], popxl.dtype.as_dtype(a), name) for name, a in host.items()}
        losses = popxl.d2h_stream((), streams["x"].dtype, "loss")
        initial = [w.astype(dtype) for w in workload.weights().values()]
        variables = [popxl.replica_sharded_variable(w)[1] if sharded else popxl.variable(w) for w in initial]
        weights = [collectives.replicated_all_gather(v) for v in variables] if sharded else variables
        forward = ir.create_graph(loss_of, streams["x"].spec, streams["labels"].spec, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])

        def gradients_of(*weights):
            call = ops.call_with_info(forward, ops.host_load(streams["x"]), ops.host_load(streams["labels"]), *weights)
            ops.host_store(losses, call.outputs[0])
            seed = popxl.constant(1 / accumulation, losses.dtype)
            return ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(call))

        def accumulate(*totals_and_weights):
            totals, weights = totals_and_weights[: len(variables)], totals_and_weights[len(variables) :]
            return [var_updates.accumulate_(total, g) for total, g in zip(totals, gradients_of(*weights))]

        if accumulation > 1:
            zeros = [ops.init(w.shape, w.dtype) for w in weights]
            gradients = ops.repeat(ir.create_graph(accumulate, *zeros, *weights), accumulation, *zeros, *weights)
        else:
            gradients = gradients_of(*weights)
        rate = ops.host_load(streams["rate"]) if streamed_rate else workload.learning_rate
        for variable, gradient in zip(variables, gradients):
            if sharded:
                gradient = collectives.replicated_reduce_scatter(gradient, "mean", None, True)
            else:
                gradient = collectives.replicated_all_reduce(gradient, "mean")
            ops.scaled_add_(variable, _adam(gradient) if workload.optimizer == "adam" else gradient, b=-rate)

    session = popxl.Session(ir, "ipu_model").__enter__()
    leading = [length for length in (accumulation, workload.replicas) if length > 1]
    inputs = {streams[n]: np.repeat(a[None], accumulation, 0).reshape(*leading, *a.shape[1:]) for n, a in host.items()}
    return lambda: float(session.run(inputs)[losses].mean(dtype=np.float32))


def _adam(gradient):
    m, v = (popxl.variable(np.zeros(gradient.shape, np.float32)) for _ in range(2))
    var_updates.accumulate_moving_average_(m, gradient, ADAM["beta1"])
    var_updates.accumulate_moving_average_square_(v, gradient, ADAM["beta2"])
    step = popxl.variable(np.float32(0))
    return var_updates.adam_updater(m, v, None, step, None, ADAM["beta1"], ADAM["beta2"], ADAM["eps"])

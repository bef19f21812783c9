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

    def gather(self, table, tokens):
        return ops.gather(table, tokens)

    def scores(self, x, table):
        return x.reshape((-1, x.shape[-1])) @ table.T

    def conv(self, x, w, stride):
        return ops.conv(x, w, stride=(stride, stride), padding=(1, 1, 1, 1))

    def global_mean(self, x):
        return ops.mean(x, (2, 3))


def prepare(workload, dtype="float32", sharded=False, streamed_rate=False, running_mean=False, stochastic=False):
    """`sharded` shards the weights. A running mean is kept as popxl-addons does, in variables that nothing resets."""
    ir, accumulation = popxl.Ir(replication=workload.replicas), workload.accumulation
    ir.num_host_transfers = accumulation
    ir._pb_ir.getSessionOptions().enableStochasticRounding = stochastic
    x, labels = workload.batches()
    host = {"x": x if workload.vocabulary else x.astype(dtype), "labels": labels}
    if streamed_rate:
        host["rate"] = np.full(x.shape[:2], workload.learning_rate, np.float32)

    def loss_of(x, labels, *weights):
        logits = workload.forward(Layers(), dict(zip(workload.weight_shapes, weights)), x)
        return ops.nll_loss(ops.softmax(logits, axis=1), labels)

    with ir.main_graph, popxl.in_sequence():
        streams = {name: popxl.h2d_stream(a.shape[2:], popxl.dtype.as_dtype(a), name) for name, a in host.items()}
        initial = [w.astype(dtype) for w in workload.weights().values()]
        variables = [popxl.replica_sharded_variable(w)[1] if sharded else popxl.variable(w) for w in initial]
        weights = [collectives.replicated_all_gather(v) for v in variables] if sharded else variables
        losses = popxl.d2h_stream((), weights[0].dtype, "loss")
        forward = ir.create_graph(loss_of, streams["x"].spec, streams["labels"].spec, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:]) if workload.optimizer else None

        def gradients_of(*weights):
            call = ops.call_with_info(forward, ops.host_load(streams["x"]), ops.host_load(streams["labels"]), *weights)
            ops.host_store(losses, call.outputs[0])
            seed = popxl.constant(1 if running_mean else 1 / accumulation, losses.dtype)
            return ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(call)) if backward else []

        def accumulate(count, *totals_and_weights):
            totals, weights = totals_and_weights[: len(variables)], totals_and_weights[len(variables) :]
            for total, g in zip(totals, gradients_of(*weights)):
                var_updates.accumulate_mean_(total, g, count) if running_mean else var_updates.accumulate_(total, g)
            count += 1

        if accumulation > 1:
            zeros = (np.zeros(w.shape, dtype) for w in weights)
            gradients = [popxl.variable(x) if running_mean else ops.init(x.shape, losses.dtype) for x in zeros]
            carried = ops.init((), popxl.float32), *gradients
            loop = ir.create_graph(accumulate, *carried, *weights)
            site = ops.repeat_with_info(loop, accumulation, *carried, *weights)
            for tensor in carried:
                site.set_parent_input_modified(tensor)
        else:
            gradients = gradients_of(*weights)
        rate = ops.host_load(streams["rate"]) if streamed_rate else workload.learning_rate
        _update(workload, variables, gradients, rate, sharded)

    session = popxl.Session(ir, "ipu_hw").__enter__()
    leading = [length for length in (accumulation, workload.replicas) if length > 1]
    inputs = {streams[name]: array.reshape((*leading, *array.shape[2:])) for name, array in host.items()}
    return lambda: float(session.run(inputs)[losses].mean(dtype=np.float32))


def _update(workload, variables, gradients, rate, sharded):
    on_shards = sharded or workload.sharded_state
    if on_shards:
        gradients = [collectives.replicated_reduce_scatter(x, "mean", None, True) for x in gradients]
    else:
        gradients = [collectives.replicated_all_reduce_(x, "mean") for x in gradients]
    if workload.clip_norm:
        square = sum(ops.sumsquare(ops.cast(x, popxl.float32)) for x in gradients)
        norm = ops.sqrt(collectives.replicated_all_reduce(square) if on_shards else square)
        factor = workload.clip_norm / ops.maximum(norm, popxl.constant(np.float32(workload.clip_norm)))
        gradients = [ops.cast(x, popxl.float32) * factor for x in gradients]
    for variable, gradient in zip(variables, gradients):
        direction = (
            _adam(gradient, variable.meta_shape or variable.shape, on_shards)
            if workload.optimizer == "adam"
            else gradient
        )
        if on_shards and not sharded:
            direction = collectives.replicated_all_gather(direction)
        ops.scaled_add_(variable, direction, b=-rate)


def _adam(gradient, shape, on_shards):
    zeros = (np.zeros(shape, np.float32) for _ in range(2))
    m, v = (popxl.replica_sharded_variable(x)[1] if on_shards else popxl.variable(x) for x in zeros)
    var_updates.accumulate_moving_average_(m, gradient, ADAM["beta1"])
    var_updates.accumulate_moving_average_square_(v, gradient, ADAM["beta2"])
    step = popxl.variable(np.float32(0))
    return var_updates.adam_updater(m, v, None, step, None, ADAM["beta1"], ADAM["beta2"], ADAM["eps"])

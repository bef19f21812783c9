"""Two residual MLP blocks in PopXL, cut 4 ways and trained with sharded Adam, with bugs that can be switched on.

A comment marks the line of each bug.
"""

import numpy as np

import poprep
import popxl
from popxl import ops
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce, replicated_reduce_scatter

WIDTH, HIDDEN, LAYERS = 8, 16, 2


def up_and_down(x, up, down):
    hidden = ops.gelu(x @ up)  # first product.
    return hidden @ down  # product.


def adam(weight, gradient, group, name):
    zeros = np.zeros((group.num_groups, *weight.meta_shape), np.float32).squeeze()
    _, m = popxl.replica_sharded_variable(zeros, name=f"{name}.m", replica_grouping=group)
    _, v = popxl.replica_sharded_variable(zeros, name=f"{name}.v", replica_grouping=group)
    step = popxl.variable(0.0, name=f"{name}.step")
    ops.var_updates.accumulate_moving_average_(m, gradient, 0.9)
    ops.var_updates.accumulate_moving_average_square_(v, gradient, 0.999)
    update = ops.var_updates.adam_updater(m, v, time_step=step, beta1=0.9, beta2=0.999, epsilon=1e-4)
    ops.scaled_add_(weight, update, b=-0.01)  # update.


class Job:
    """The global batch is the same on any number of replicas."""

    def __init__(self, bug="", ways=4, copies=4, batch=8, dropout=0.25):
        self.bug, self.ways, self.copies, self.batch, self.dropout = bug, ways, copies, batch, dropout
        self.ir = popxl.Ir(replication=ways * copies)
        self.model = self.ir.replica_grouping(stride=1, group_size=ways)
        self.cut = self.model.transpose()
        self.everyone = self.ir.replica_grouping()
        self.shards, self.variables = {}, []
        with self.ir.main_graph, popxl.in_sequence():
            self.build()
        self.session = popxl.Session(self.ir, "ipu_model")

    def weight(self, name, value, group):
        value = value.astype(np.float32) if group.num_groups > 1 else value.astype(np.float32).reshape(value.shape[-2:])
        variable, self.shards[name] = popxl.replica_sharded_variable(value, name=name, replica_grouping=group)
        self.variables.append(variable)
        return replicated_all_gather(self.shards[name], group=group)

    def build(self):
        rng, rows = np.random.default_rng(0), self.batch // self.copies
        self.inputs = popxl.h2d_stream((rows, WIDTH), popxl.float32, "inputs")
        self.seeds = popxl.h2d_stream((2,), popxl.uint32, "seeds")
        self.losses = popxl.d2h_stream((), popxl.float32, "losses")
        x = target = ops.host_load(self.inputs)
        seed, layers = ops.host_load(self.seeds), []
        for layer in range(LAYERS):
            with popxl.name_scope(f"block{layer}"):
                up = np.stack(np.split(rng.normal(0, 0.3, (WIDTH, HIDDEN)), self.ways, 1))
                down = np.stack(np.split(rng.normal(0, 0.3, (HIDDEN, WIDTH)), self.ways, 0))
                weights = [self.weight(f"up{layer}", up, self.cut), self.weight(f"down{layer}", down, self.cut)]
                bias = self.weight(f"bias{layer}", rng.normal(0, 0.3, (1, WIDTH)), self.everyone)
                if not layer:
                    forward = self.ir.create_graph(up_and_down, x, *weights)
                    backward = popxl.transforms.autodiff(forward)
                call = ops.call_with_info(forward, x, *weights)  # call.
                x, mask = self.finish_block(x, call.outputs[0], bias, seed, self.bug if layer else "")
                layers.append((call, mask))
        error = x - target * 0.5
        ops.host_store(self.losses, ops.mean(error * error))
        dx = error * (2 / (rows * WIDTH))
        for layer, (call, mask) in reversed(list(enumerate(layers))):
            dx = self.learn(layer, dx, mask, backward, call, self.bug if layer else "")

    def finish_block(self, x, y, bias, seed, bug):
        if bug == "early bias":
            y = y + bias  # early bias.
        if bug == "nan":
            gains = np.where(np.arange(self.ways * self.copies) == 6, -1, 1).astype(np.float32)
            gain = popxl.variable(gains, name="gain", replica_grouping=self.ir.replica_grouping(group_size=1))
            y = y * ops.sqrt(gain)  # nan.
        if bug != "missing":
            y = replicated_all_reduce(y, group=self.cut if bug == "grouping" else self.model)  # missing. grouping.
        if bug == "twice":
            y = replicated_all_reduce(y, group=self.model)  # twice.
        y = y if bug == "early bias" else y + bias
        mask = popxl.constant(np.ones(y.shape, np.float32))
        if self.dropout:
            seed = popxl.constant(np.uint32([1, 2])) if bug == "one seed" else seed
            mask = ops.dropout(mask, seed, self.dropout)  # one seed.
        return x + y * (0.5 if bug == "scale" else 1.0) * mask, mask  # scale.

    def learn(self, layer, dx, mask, backward, call, bug):
        dy = dx * mask
        partial, *gradients = ops.call(backward.graph, dy, inputs_dict=backward.inputs_dict(call))
        for name, gradient in zip(("up", "down", "bias"), [*gradients, ops.sum(dy, 0, keepdims=True)]):
            group = self.everyone if name == "bias" else self.cut
            is_hit = name == "up"
            op = "add" if is_hit and bug == "sum" else "mean"
            if is_hit and bug == "too wide":
                gradient = replicated_all_reduce(gradient, "mean")  # too wide.
            if is_hit and bug == "unreduced":
                shard = ops.collectives.replica_sharded_slice(gradient, group)  # unreduced.
            else:
                shard = replicated_reduce_scatter(gradient, op, group, True)  # sum.
            adam(self.shards[f"{name}{layer}"], shard, group, f"{name}{layer}")
        if bug != "missing backward":
            partial = replicated_all_reduce(partial, group=self.model)  # missing backward.
        return dx + partial

    def step(self, number=0):
        x = np.random.default_rng(number).standard_normal((self.copies, self.batch // self.copies, WIDTH), np.float32)
        seeds = np.stack([np.arange(self.copies), np.full(self.copies, number)], 1).astype(np.uint32)
        given = {self.inputs: x.repeat(self.ways, 0), self.seeds: seeds.repeat(self.ways, 0)}
        return self.session.run({k: v.reshape(v.shape[len(v) == 1 :]) for k, v in given.items()})[self.losses]

    def traced(self, steps=1, **options):
        with self.session, poprep.trace(self.session, **options) as trace:
            for number in range(steps):
                self.step(number)
        return trace

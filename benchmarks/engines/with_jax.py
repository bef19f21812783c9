"""JAX, as `shard_map` over forced host devices or as `vmap` on one."""

import os
from functools import partial

import numpy as np

from benchmarks.workloads import ADAM


def prepare(workload, form):
    if form == "shard_map":  # Read when JAX is imported.
        os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={workload.replicas}"
    import jax
    import jax.numpy as jnp
    from jax.sharding import NamedSharding, PartitionSpec

    class Layers:
        add, relu, gelu, mean = map(staticmethod, (jnp.add, jax.nn.relu, jax.nn.gelu, jnp.mean))

        def linear(self, x, w, b):
            return (x.reshape(-1, len(w)) @ w + b).reshape(*x.shape[:-1], -1)

        def layer_norm(self, x, gain, bias):
            return jax.nn.standardize(x, epsilon=1e-5) * gain + bias

        def attention(self, q, k, v, heads):
            shape = q.shape
            q, k, v = (x.reshape(*shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
            return (jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v).swapaxes(1, 2).reshape(shape)

        def conv(self, x, w, stride):  # Channels first: with channels last, XLA takes over three times as long.
            return jax.lax.conv_general_dilated(x, w, (stride,) * 2, [(1, 1)] * 2)

        def global_mean(self, x):
            return x.mean((2, 3))

    def local_loss(weights, x, labels):
        logits = workload.forward(Layers(), weights, x)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def replica_step(state, x, labels):
        weights, m, v, t = state
        loss, gradients = jax.lax.pmean(jax.value_and_grad(local_loss)(weights, x, labels), "replica")
        if workload.optimizer == "adam":
            beta1, beta2, t = ADAM["beta1"], ADAM["beta2"], t + 1
            m = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, m, gradients)
            v = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, v, gradients)
            gradients = jax.tree.map(
                lambda m, v: m / (1 - beta1**t) / (jnp.sqrt(v / (1 - beta2**t)) + ADAM["eps"]), m, v
            )
        return (jax.tree.map(lambda w, g: w - workload.learning_rate * g, weights, gradients), m, v, t), loss

    weights = workload.weights()
    moments = [jax.tree.map(np.zeros_like, weights) if workload.optimizer == "adam" else None for _ in range(2)]
    state = (weights, *moments, np.float32(0))
    x, labels = (array[0] for array in workload.batches())
    if form == "vmap":
        mapped = jax.vmap(replica_step, in_axes=(None, 0, 0), out_axes=None, axis_name="replica")
    else:
        mesh, whole, split = (
            jax.make_mesh((workload.replicas,), ("replica",)),
            PartitionSpec(),
            PartitionSpec("replica"),
        )
        shard = partial(jax.shard_map, mesh=mesh, in_specs=(whole, split, split), out_specs=whole, check_vma=False)
        mapped = shard(lambda state, x, labels: replica_step(state, x[0], labels[0]))
        state = jax.device_put(state, NamedSharding(mesh, whole))
        x, labels = jax.device_put((x, labels), NamedSharding(mesh, split))
    compiled = jax.jit(mapped, donate_argnums=0)

    def step():
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, x, labels))
        return float(loss)

    return step

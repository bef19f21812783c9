"""The models, written once against the few layers that each engine supplies."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

CLASSES = 10
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6}


@dataclass(frozen=True)
class Workload:
    """Training minimises the mean cross-entropy of `forward(layers, weights, x)` over all replicas' samples."""

    title: str
    forward: Callable
    weight_shapes: dict[str, tuple[int, ...]]
    sample_shape: tuple[int, ...]
    replicas: int
    micro_batch: int
    optimizer: str = "sgd"
    learning_rate: float = 0.05

    def weights(self):
        rng, weights = np.random.default_rng(0), {}
        for name, shape in self.weight_shapes.items():
            if len(shape) == 1:
                weights[name] = np.full(shape, name.endswith("gain"), np.float32)
            else:
                fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
                weights[name] = rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)
        return weights

    def batch(self):
        """Samples and labels, as (replicas, micro-batch, ...)."""
        rng, leading = np.random.default_rng(1), (self.replicas, self.micro_batch)
        return rng.standard_normal((*leading, *self.sample_shape), np.float32), rng.integers(
            0, CLASSES, leading, np.int32
        )


def _linear_shapes(name, inputs, outputs):
    return {f"{name}_w": (inputs, outputs), f"{name}_b": (outputs,)}


def _linear(layers, weights, name, x):
    return layers.linear(x, weights[f"{name}_w"], weights[f"{name}_b"])


def mlp(title, widths, replicas, micro_batch):
    def forward(layers, weights, x):
        for index in range(len(widths) - 1):
            x = _linear(layers, weights, f"l{index}", layers.relu(x) if index else x)
        return x

    shapes = {}
    for index, pair in enumerate(itertools.pairwise(widths)):
        shapes |= _linear_shapes(f"l{index}", *pair)
    return Workload(title, forward, shapes, (widths[0],), replicas, micro_batch)


def transformer(depth=2, width=128, heads=4, length=64):
    def forward(layers, weights, x):
        for i in range(depth):
            q, k, v = (_linear(layers, weights, f"{part}{i}", x) for part in "qkv")
            attended = _linear(layers, weights, f"o{i}", layers.attention(q, k, v, heads))
            x = layers.layer_norm(layers.add(x, attended), weights[f"n{i}_gain"], weights[f"n{i}_b"])
            expanded = _linear(layers, weights, f"down{i}", layers.gelu(_linear(layers, weights, f"up{i}", x)))
            x = layers.layer_norm(layers.add(x, expanded), weights[f"m{i}_gain"], weights[f"m{i}_b"])
        return _linear(layers, weights, "head", layers.mean(x, (1,)))

    shapes = _linear_shapes("head", width, CLASSES)
    for i in range(depth):
        for part in "qkvo":
            shapes |= _linear_shapes(f"{part}{i}", width, width)
        shapes |= _linear_shapes(f"up{i}", width, 4 * width) | _linear_shapes(f"down{i}", 4 * width, width)
        shapes |= {f"{norm}{i}_{kind}": (width,) for norm in "nm" for kind in ("gain", "b")}
    return Workload("Transformer encoder", forward, shapes, (length, width), 16, 4, "adam", 1e-3)


def convolutions(channels=(3, 32, 64, 128, 128), strides=(1, 2, 2, 1)):
    def forward(layers, weights, x):
        for index, stride in enumerate(strides):
            x = layers.relu(layers.conv(x, weights[f"c{index}"], stride))
        return _linear(layers, weights, "head", layers.global_mean(x))

    shapes = {f"c{index}": (after, before, 3, 3) for index, (before, after) in enumerate(itertools.pairwise(channels))}
    return Workload("Convolutions", forward, shapes | _linear_shapes("head", channels[-1], CLASSES), (3, 32, 32), 16, 8)


WORKLOADS = {
    "mlp": mlp("MLP", (784, 256, 256, CLASSES), 256, 8),
    "transformer": transformer(),
    "convolutions": convolutions(),
    "wide": mlp("67 MB MLP", (2048,) * 5, 256, 4),
}

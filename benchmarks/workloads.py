"""The models, written once against the few layers that each engine supplies."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  It lets NumPy take the name "bfloat16".
import numpy as np

from benchmarks.sizes import sized

CLASSES = 10
HEADS, WIDTH, WIDE = 12, sized(768, 24), sized(2048, 32)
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
    optimizer: str | None = "sgd"
    """One of "sgd", "adam" or "lamb". None only computes the loss."""
    learning_rate: float = 0.05
    accumulation: int = 1
    vocabulary: int = 0
    """If it is not 0, samples are tokens."""
    label_shape: tuple[int, ...] = ()
    sharded_state: bool = False
    clip_norm: float | None = None
    frozen: tuple[str, ...] = ()

    def weights(self):
        rng, weights = np.random.default_rng(0), {}
        for name, shape in self.weight_shapes.items():
            if len(shape) == 1:
                weights[name] = np.full(shape, name.endswith("gain"), np.float32)
            else:
                fan_in = shape[0] if len(shape) == 2 and not name.endswith("table") else np.prod(shape[1:])
                weights[name] = rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)
        return weights

    def batches(self):
        """Samples and labels, as (accumulation, replicas, micro-batch, ...)."""
        rng, leading = np.random.default_rng(1), (self.accumulation, self.replicas, self.micro_batch)
        shape = (*leading, *self.sample_shape)
        x = rng.integers(0, self.vocabulary, shape, np.int32) if self.vocabulary else rng.standard_normal(shape, "f4")
        labels = rng.integers(0, self.vocabulary if self.label_shape else CLASSES, leading + self.label_shape, np.int32)
        return x, labels.reshape(*leading[:2], -1)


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


def _encoder(layers, weights, x, depth, heads):
    for i in range(depth):
        q, k, v = (_linear(layers, weights, f"{part}{i}", x) for part in "qkv")
        attended = _linear(layers, weights, f"o{i}", layers.attention(q, k, v, heads))
        x = layers.layer_norm(layers.add(x, attended), weights[f"n{i}_gain"], weights[f"n{i}_b"])
        expanded = _linear(layers, weights, f"down{i}", layers.gelu(_linear(layers, weights, f"up{i}", x)))
        x = layers.layer_norm(layers.add(x, expanded), weights[f"m{i}_gain"], weights[f"m{i}_b"])
    return x


def _encoder_shapes(depth, width):
    shapes = {}
    for i in range(depth):
        for part in "qkvo":
            shapes |= _linear_shapes(f"{part}{i}", width, width)
        shapes |= _linear_shapes(f"up{i}", width, 4 * width) | _linear_shapes(f"down{i}", 4 * width, width)
        shapes |= {f"{norm}{i}_{kind}": (width,) for norm in "nm" for kind in ("gain", "b")}
    return shapes


def transformer(depth=2, width=128, heads=4, length=64):
    def forward(layers, weights, x):
        return _linear(layers, weights, "head", layers.mean(_encoder(layers, weights, x, depth, heads), (1,)))

    shapes = _linear_shapes("head", width, CLASSES) | _encoder_shapes(depth, width)
    return Workload("Transformer encoder", forward, shapes, (length, width), 16, 4, "adam", 1e-3)


def _on_tokens(title, forward, shapes, length, replicas, accumulation, micro_batch):
    """The optimizer of most real jobs: Adam with sharded state, and clipping."""
    workload = Workload(title, forward, shapes, (length,), replicas, micro_batch, "adam", 1e-5, accumulation)
    return replace(workload, vocabulary=shapes["table"][0], sharded_state=True, clip_norm=1.0)


def embedding(rows=120_000, width=96, hidden=256):
    def forward(layers, weights, x):
        pooled = layers.mean(layers.gather(weights["table"], x), (1,))
        return _linear(layers, weights, "head", layers.relu(_linear(layers, weights, "hidden", pooled)))

    shapes = (
        {"table": (rows, width)} | _linear_shapes("hidden", width, hidden) | _linear_shapes("head", hidden, CLASSES)
    )
    return _on_tokens("120,000 x 96 embedding", forward, shapes, 24, 256, 1, 8)


def _embedded(layers, weights, tokens, depth):
    x = layers.add(layers.gather(weights["table"], tokens), weights["position_table"])
    return _encoder(layers, weights, x, depth, heads=HEADS)


def bert(depth=3, length=64):
    def forward(layers, weights, x):
        return _linear(layers, weights, "head", layers.mean(_embedded(layers, weights, x, depth), (1,)))

    shapes = {"table": (sized(30522, 50), WIDTH), "position_table": (length, WIDTH)}
    shapes |= _encoder_shapes(depth, WIDTH) | _linear_shapes("head", WIDTH, CLASSES)
    return _on_tokens("3 layers of BERT-base", forward, shapes, length, 32, 2, 1)


def distilgpt2(depth=6, length=16):
    """Its sizes and its tied embedding, in the encoder's layers."""

    def forward(layers, weights, x):
        return layers.scores(_embedded(layers, weights, x, depth), weights["table"])

    shapes = {"table": (sized(50257, 50), WIDTH), "position_table": (length, WIDTH)} | _encoder_shapes(depth, WIDTH)
    return replace(_on_tokens("distilgpt2's shapes", forward, shapes, length, 16, 2, 1), label_shape=(length,))


def convolutions(channels=(3, 32, 64, 128, 128), strides=(1, 2, 2, 1)):
    def forward(layers, weights, x):
        for index, stride in enumerate(strides):
            x = layers.relu(layers.conv(x, weights[f"c{index}"], stride))
        return _linear(layers, weights, "head", layers.global_mean(x))

    shapes = {f"c{index}": (after, before, 3, 3) for index, (before, after) in enumerate(itertools.pairwise(channels))}
    return Workload("Convolutions", forward, shapes | _linear_shapes("head", channels[-1], CLASSES), (3, 32, 32), 16, 8)


WORKLOADS = {
    "mlp": mlp("MLP", sized((784, 256, 256, CLASSES), (8, 8, CLASSES)), 256, 8),
    "transformer": sized(transformer(), transformer(1, 8, 2, 4)),
    "convolutions": sized(convolutions(), convolutions((3, 4), (2,))),
    "wide": mlp("67 MB MLP", (WIDE,) * 5, 256, 4),
    "accumulating": replace(mlp("four 2048 x 2048 layers", (WIDE,) * 5, 128, 4), accumulation=3),
    "accumulating_odd": replace(mlp("four 2039 x 2039 layers", (WIDE - 9,) * 5, 128, 4), accumulation=3),
    "embedding": sized(embedding(), embedding(100, 8, 8)),
    "embedding_odd": sized(embedding(119_993, 97, 251), embedding(97, 7, 7)),
    "bert": sized(bert(), bert(1, 4)),
    "distilgpt2": sized(distilgpt2(), distilgpt2(1, 4)),
    "inference": replace(mlp("one row through four layers", (WIDE,) * 5, 1, 1), optimizer=None),
}

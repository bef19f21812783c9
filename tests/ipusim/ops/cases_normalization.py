import numpy as np

from ipusim.ops.normalization import batch_norm, batch_norm_inference, group_norm, layer_norm, local_response_norm
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

EPSILON = 1e-3


def whiten(x, axes):
    x = x.astype(np.float64)
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + EPSILON), mean, variance


def per_channel(y, scale, bias):
    return np.moveaxis(np.moveaxis(y, 1, -1) * scale + bias, -1, 1)


def layers(name, inputs, axis, tolerance=1e-5):
    def oracle(x, scale, bias):
        y, mean, variance = whiten(x, tuple(range(axis, x.ndim)))
        return y * scale + bias, mean, variance

    return Case(lambda *xs: layer_norm(*xs, axis, EPSILON), oracle, inputs, f"layer_norm, {name}", tolerance=tolerance)


def groups(shape, count, strided=False):
    def oracle(x, scale, bias):
        channels = np.arange(shape[1])
        group_of = channels % count if strided else channels // (shape[1] // count)
        y, mean, variance = np.empty(shape), np.empty((shape[0], count)), np.empty((shape[0], count))
        for n, g in np.ndindex(shape[0], count):
            y[n, group_of == g], m, v = whiten(x[n, group_of == g], None)
            mean[n, g], variance[n, g] = m.item(), v.item()
        return per_channel(y, scale, bias), mean.ravel(), variance.ravel()

    inputs, name = [shape, shape[1:2], shape[1:2]], f"group_norm of {shape} in {count}{' strided' * strided}"
    return Case(lambda *xs: group_norm(*xs, count, EPSILON, strided), oracle, inputs, name)


def batches(x, scale, bias):
    y, mean, variance = whiten(x, (0, *range(2, x.ndim)))
    return per_channel(y, scale, bias), mean.ravel(), variance.ravel()


CASES = [
    layers("last axis", [(2, 3, 7), (7,), (7,)], 2),
    layers("broadcast parameters", [(2, 3, 5), (3, 1), (5,)], 1),
    layers("long rows", [(3, 9001), (9001,), (9001,)], 1),
    layers("large mean", [In((3, 50), 998, 1002), (50,), (50,)], 1, tolerance=1e-3),
    groups((2, 6, 3, 2), 3),
    groups((2, 6, 3), 2, strided=True),
    groups((2, 3, 5), 3),
    groups((3, 5), 1),
    Case(lambda *xs: batch_norm(*xs, EPSILON), batches, [(3, 5, 31, 33), (5,), (5,)], "batch_norm"),
    Case(
        lambda *xs: batch_norm_inference(*xs, EPSILON),
        onnxruntime_op("BatchNormalization", epsilon=EPSILON),
        [(2, 3, 4), (3,), (3,), (3,), In((3,), 0.5, 2)],
        "batch_norm_inference",
    ),
    Case(
        lambda x: local_response_norm(x, 3, 0.5, 0.75, 2.0),
        onnxruntime_op("LRN", size=3, alpha=0.5, beta=0.75, bias=2.0),
        [(2, 5, 3, 2)],
        "local_response_norm",
    ),
]

import itertools
from collections import defaultdict

import numpy as np

from ipusim.ops.ctc import CtcBeamSearch, CtcLoss
from ipusim.ops.recurrent import ACTIVATIONS, GATES, Recurrence
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

TIME, BATCH, HIDDEN = 4, 3, 2
SIGMOID, TANH = ("Sigmoid", 0, 0), ("Tanh", 0, 0)
PARAMETERS = {"Affine": 2, "Elu": 1, "HardSigmoid": 2, "LeakyRelu": 1, "ScaledTanh": 2, "ThresholdedRelu": 1}


def recurrence(name, cell, activations, reverse=False, **options):
    """onnxruntime gives only final states for an LSTM's c, so each step's state is found by cutting the sequence."""
    width, states = GATES[cell] * HIDDEN, 1 + (cell == "LSTM")
    attributes = {key: value if key == "clip" else int(value) for key, value in options.items()}
    for index, key in enumerate(["activation_alpha", "activation_beta"]):
        if values := [float(a[index + 1]) for a in activations if PARAMETERS.get(a[0], 0) > index]:
            attributes[key] = values
    step = onnxruntime_op(
        cell, outputs=1 + states, hidden_size=HIDDEN, activations=[a[0] for a in activations], **attributes
    )

    def oracle(x, weights, extra, state, lengths):
        bias, result = np.zeros((1, 2 * width), np.float32), np.empty((TIME, *state.shape), np.float32)
        if cell == "GRU":
            bias[0, -HIDDEN:] = extra
        fixed = np.eye(width, dtype=np.float32)[None], weights.T[None].copy(), bias, np.ones(BATCH, np.int32)
        for t in range(TIME)[:: -1 if reverse else 1]:
            peepholes = [extra.reshape(1, -1)] if cell == "LSTM" else []
            stepped = np.concatenate(step(x[t : t + 1], *fixed, *state[:, None], *peepholes)[1:])
            state = result[t] = np.where((t < lengths)[:, None], stepped, state)
        return result

    extra = {"RNN": (0,), "GRU": (HIDDEN,), "LSTM": (3, HIDDEN)}[cell]
    inputs = [(TIME, BATCH, width), (HIDDEN, width), extra, (states, BATCH, HIDDEN), In((BATCH,), 0, 6, np.int32)]
    return Case(Recurrence(cell, activations, reverse, **options), oracle, inputs, f"{cell}, {name}", tolerance=1e-4)


def labellings(x, blank):
    """The log probability of every labelling of one sequence, by listing all alignments."""
    totals = defaultdict(lambda: -np.inf)
    for path in itertools.product(range(x.shape[1]), repeat=len(x)):
        labels = tuple(symbol for symbol, _ in itertools.groupby(path) if symbol != blank)
        totals[labels] = np.logaddexp(totals[labels], x[np.arange(len(x)), list(path)].sum())
    return totals


def ctc_loss(x, targets, lengths, target_lengths):
    losses = [-labellings(x[:n, i], 2)[tuple(targets[i, :m])] for i, (n, m) in enumerate(zip(lengths, target_lengths))]
    return np.nan_to_num(losses, posinf=0)


def best_paths(x, lengths):
    ranked = [sorted(labellings(x[:n, i], 1).items(), key=lambda item: -item[1])[:3] for i, n in enumerate(lengths)]
    return (
        np.array([[score for _, score in paths] for paths in ranked]),
        np.array([[len(labels) for labels, _ in paths] for paths in ranked]),
        np.array([[(*labels, 0, 0, 0, 0)[:4] for labels, _ in paths] for paths in ranked]),
    )


CASES = [
    *(recurrence(name, "RNN", ((name, 0.25, 0.5),)) for name in ACTIVATIONS),
    recurrence("backwards and clipped", "RNN", (TANH,), reverse=True, clip=1.0),
    recurrence("plain", "GRU", (SIGMOID, TANH)),
    recurrence("linear before reset", "GRU", (SIGMOID, TANH), reverse=True, linear_before_reset=True),
    recurrence("peepholes", "LSTM", (SIGMOID, TANH, ("Softsign", 0, 0))),
    recurrence("coupled gates", "LSTM", (SIGMOID, TANH, TANH), reverse=True, input_forget=True),
    Case(
        CtcLoss(blank=2, zero_infinity=True),
        ctc_loss,
        [(4, 8, 3), In((8, 3), 0, 2, np.uint32), In((8,), 0, 5, np.uint32), In((8,), 0, 4, np.uint32)],
    ),
    Case(CtcBeamSearch(blank=1, top_paths=3), best_paths, [(4, 3, 3), In((3,), 1, 5, np.uint32)], gradient=False),
]

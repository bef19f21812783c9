"""Fourier transforms."""

from __future__ import annotations

import numpy as np

from ipusim.ops.elementwise import widened
from ipusim.ops.fourier import fourier
from ipusim.ops.gather import Gather
from ipusim.types import INT32, check
from ipusim.value import Value, constant
from poprep.onnx.operands import scalar
from poprep.onnx.registry import OnnxNode, converts, normalise_axis


@converts("DFT")
def transform(node: OnnxNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    along = normalise_axis(scalar(node, axis) if axis else node.get("axis", 1 if node.opset < 20 else -2), x.rank)
    return fourier(
        x, along, scalar(node, length) if length else None, bool(node.get("inverse")), bool(node.get("onesided"))
    )


@converts("STFT")
def transform_frames(
    node: OnnxNode, signal: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    if signal.rank == 2:  # PyTorch's exporters leave out the last axis of a real signal.
        signal = signal.reshape((*signal.shape, 1))
    check(signal.rank == 3, f"The signal must have shape [batch, samples, 1 or 2], but it is {signal.type}.")
    samples, hop = signal.shape[1], scalar(node, step)
    frame = scalar(node, length) if length else window.type.size if window else samples
    check(hop > 0 and 0 < frame <= samples, f"Frames of {frame} samples, {hop} apart, do not fit {signal.type}.")
    positions = np.arange(0, samples - frame + 1, hop, dtype=INT32)[:, None] + np.arange(frame, dtype=INT32)
    frames = Gather(1)(widened(signal), constant(positions))
    if window:
        check(window.shape == (frame,), f"The window, {window.type}, must have the length of a frame, {frame}.")
        frames = frames * window.astype(frames.dtype).reshape((frame, 1))
    return fourier(frames, 2, onesided=bool(node.get("onesided", 1))).astype(signal.dtype)

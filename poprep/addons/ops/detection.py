"""The non-maximum suppression of Graphcore's YOLOv4."""

from __future__ import annotations

import numpy as np

from ipusim.types import INT32, TensorType, check, check_float
from poprep.addons.ops.base import AddonsOp


class SuppressOverlaps(AddonsOp):
    """Picks each image's best `count` pairs of a box and a class, given scores for each pair and boxes as corners.

    A pick drops the pairs of its class whose intersection over union with it exceeds `overlap`. With a `sigma` it
    lowers their scores instead. The outputs are the picks' indices, scores, boxes and classes, and their number.
    """

    count: int
    overlap: float
    least_score: float
    sigma: float
    differentiable = False

    def infer(self, scores: TensorType, boxes: TensorType) -> list[TensorType]:
        check_float(scores)
        check(
            scores.rank == 3 and boxes.shape == (*scores.shape[:2], 4),
            f"Expected scores [images, boxes, classes] and boxes [images, boxes, 4], but got {scores} and {boxes}.",
        )
        shape = (scores.shape[0], self.count)
        numbers = TensorType(shape, INT32)
        return [numbers, scores.with_shape(shape), boxes.with_shape((*shape, 4)), numbers, TensorType(shape[:1], INT32)]

    def forward(self, scores: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, ...]:
        shape = (len(scores), self.count)
        indices, classes = np.full(shape, -1), np.full(shape, np.iinfo(INT32).max)
        best_scores, best_boxes = np.zeros(shape, scores.dtype), np.zeros((*shape, 4), boxes.dtype)
        for image, (left, corners) in enumerate(zip(scores.copy(), boxes)):
            for pick in range(self.count):
                box, kind = np.unravel_index(left.argmax(), left.shape)
                if not left[box, kind] > self.least_score:
                    break
                indices[image, pick], classes[image, pick] = box, kind
                best_scores[image, pick], best_boxes[image, pick] = left[box, kind], corners[box]
                overlaps, is_open = _overlaps(corners, corners[box]), left[:, kind] > self.least_score
                if self.sigma:
                    left[is_open, kind] *= np.exp(-(overlaps[is_open] ** 2) / self.sigma)
                else:
                    left[overlaps > self.overlap, kind] = -np.inf
                left[box, kind] = -np.inf
        return indices, best_scores, best_boxes, classes, (indices >= 0).sum(1)


def _overlaps(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Each box's intersection over union with one."""
    shared = np.maximum(np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2]), 0).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    return shared / np.where(union > 0, union, 1)

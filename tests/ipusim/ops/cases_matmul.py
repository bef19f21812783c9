import numpy as np

from ipusim.ops.grouped_products import GroupedMatMul
from ipusim.ops.matmul import MatMul, matmul
from tests.ipusim.ops.harness import Case, In


def grouped(x, matrices, ends):
    result = np.zeros((len(x), matrices.shape[2]), x.dtype)
    for matrix, start, stop in zip(matrices, [0, *ends], ends):
        result[start:stop] = x[start:stop] @ matrix
    return result


def ends(runs, lines):
    return In((runs,), dtype=np.int32, draw=lambda rng: np.sort(rng.integers(lines + 1, size=runs)))


CASES = [
    Case(MatMul(), np.matmul, [(2, 1, 3, 4), (5, 4, 2)]),
    Case(MatMul(True, False), lambda a, b: a.T @ b, [(4, 3), (4, 2)]),
    Case(MatMul(False, True), lambda a, b: a @ b.T, [(3, 4), (2, 4)]),
    Case(MatMul(True, True), lambda a, b: a.T @ b.T, [(4, 3), (2, 4)]),
    Case(lambda a: MatMul(False, True)(a, a), lambda a: a @ a.T, [(40, 70)], "MatMul of one buffer", tolerance=1e-4),
    *(
        Case(matmul, np.matmul, shapes, f"matmul of {shapes}", tolerance=1e-3)
        for shapes in ([(4,), (4,)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(2, 3, 4), (4, 5)], [(5, 700), (700, 900)])
    ),
    Case(MatMul(True, False), lambda a, b: a.T @ b, [(3, 203), (3, 181)], "outer product, padded"),
    Case(MatMul(False, True), lambda a, b: a @ b.T, [(256, 8), (192, 8)], "outer product, whole tiles"),
    Case(MatMul(), np.matmul, [(5, 9, 90, 100), (9, 100, 90)], "many small products", tolerance=1e-3),
    Case(GroupedMatMul(), grouped, [(7, 3), (4, 3, 2), ends(4, 7)]),
    Case(
        GroupedMatMul(True),
        lambda x, w, e: grouped(x, w.mT, e),
        [(50, 130), (5, 90, 130), ends(5, 50)],
        "compiled groups",
        tolerance=1e-3,
    ),
    Case(MatMul(), np.matmul, [(400, 300), (300, 290)], "product cut for the pool", tolerance=1e-3),
]

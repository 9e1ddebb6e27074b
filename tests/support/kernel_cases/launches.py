"""Several kernels in one launch."""

from .pieces import one, softmax
from support.kernels import Case, part


def joined():
    def step(shape):
        return part(lambda b, w, g: w - 0.1 * g, shape, shape, overwrites={0: 0})

    def product(m, k, n):
        return part(lambda b, x, y: x @ y, (m, k), (k, n))

    yield Case("updates", [step(shape) for shape in [(1,), (10,), (129, 257), (10,), (3, 5)]])
    rows, columns = part(softmax((1,)), (33, 70)), part(one("sum", axes=(0,)), (64, 50))
    yield Case("reductions", [rows, columns, part(one("max", axes=(0,)), (999,))])
    yield Case("products", [product(64, 100, 130), product(5, 7, 3)])
    yield Case("mixed", [product(33, 64, 70), columns, step((77,)), rows])

import numpy as np

from tests.ops.samples import floats, integers, sample
from unfreeze import ops
from unfreeze.core.registry import OPS

for left, right in [
    ((7, 5), (5, 19)),
    ((2, 3, 4), (4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((3, 4), (2, 4, 5)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((5,), (5,)),
    ((3, 0), (0, 2)),
    ((0, 3), (3, 2)),
]:
    sample(ops.matmul, np.matmul, floats(*left), floats(*right))
sample(ops.matmul, np.matmul, floats(7, 5, dtype=np.float64), floats(5, 9, dtype=np.float64))
sample(ops.matmul, np.matmul, integers(2, 3, 4), integers(4, 9))
sample(ops.cross, np.cross, floats(4, 1, 3), floats(2, 3))
sample(ops.cross, np.cross, integers(3), integers(3))


def einstein_sum(operands, equation):
    return np.einsum(equation, *operands)


for equation, *shapes in [
    ("bij,bkj->kbi", (2, 3, 4), (2, 5, 4)),
    ("...ij,...jk", (2, 1, 3, 4), (3, 4, 2)),
    ("ibi,b,Ac", (3, 2, 3), (2,), (2, 4)),
    ("ij,ij->", (1, 3), (2, 1)),
    ("ij,jk", (2, 0), (0, 3)),
    (",i", (), (3,)),
]:
    sample(OPS["einstein_sum"], einstein_sum, [floats(*shape) for shape in shapes], equation)
sample(ops.tensordot, np.tensordot, floats(2, 3, 4), floats(4, 5, 2), ([0, -1], [2, 0]))
sample(ops.tensordot, np.tensordot, integers(2, 3), integers(3, 2), 1)
sample(ops.tensordot, np.tensordot, floats(2), floats(3), 0)

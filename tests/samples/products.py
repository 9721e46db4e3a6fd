import numpy as np

from samples import floats, integers, sample
from unfreeze import ops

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

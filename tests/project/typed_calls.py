"""What an editor shows for ops. `make lint` has mypy check this file; it is never run."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import unfreeze as uf

x = uf.Graph().placeholder("x", "float32", ("n", 3))
assert_type(uf.ops.relu(x), uf.Variable)
assert_type(uf.ops.add(1.0, x), uf.Variable)
assert_type(uf.ops.concatenate([x, x], axis=1), uf.Variable)
assert_type(uf.ops.top_k(x, 2), tuple[uf.Variable, uf.Variable])
assert_type(uf.ops.relu(np.float32(1)), NDArray[Any])
assert_type(uf.ops.softmax([[1.0, 2.0]], axis=1), NDArray[Any])
uf.ops.softmax(x, axes=1)  # type: ignore[call-overload]

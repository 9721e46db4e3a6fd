import numpy as np

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats

case("cross", [f32([1, 2, 3]), f32([4, 5, 6])], f32([-3, 6, -3]))
case("crelu", [f32([2, -3, 0])], f32([2, 0, 0, 0, 3, 0]))
x, g = floats(2, 3), floats(2, 6)
case("crelu_bp", [x, g], finite_differences(lambda x: np.hstack([x.clip(0), (-x).clip(0)]), [x], g))
case("zeroslike", [f32([1, np.nan])], np.zeros(2, np.int32), d_args=["int32"])

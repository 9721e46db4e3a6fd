import numpy as np

from tests.nd4j.cases import case
from tests.ops.samples import f32, floats

g, m, v, peak = floats(2, 3), floats(2, 3), floats(2, 3, low=0.5, high=2), floats(2, 3, low=0.5, high=2)
case("apply_sgd", [m, g], m - 0.1 * g, t_args=[0.1])
case("sgd_updater", [g, f32(0.1)], 0.1 * g)
case("nesterovs_updater", [g, m], (0.19 * g - 0.81 * m, 0.9 * m - 0.1 * g), t_args=[0.1, 0.9])
case("ada_grad_updater", [g, v], (0.1 * g / (np.sqrt(v + g * g) + 0.01), v + g * g), t_args=[0.1, 0.01])
mean, power = 0.9 * m + 0.1 * g, 0.8 * v + 0.2 * g * g
case("rms_prop_updater", [g, v], (0.1 * g / (np.sqrt(power) + 0.01), power), t_args=[0.1, 0.8, 0.01])
change = g * np.sqrt((peak + 0.01) / (power + 0.01))
case("ada_delta_updater", [g, v, peak], (change, power, 0.8 * peak + 0.2 * change**2), t_args=[0.8, 0.01])

second_step = {"t_args": [0.1, 0.9, 0.8, 0.01], "i_args": [1]}


def adam(power):
    return 0.1 * 0.6 / 0.19 * mean / (np.sqrt(power) + 0.01)


case("adam_updater", [g, v, m], (adam(power), power, mean), **second_step)
case("adam_updater", [g, v, m, *map(f32, second_step["t_args"])], (adam(power), power, mean), i_args=[1])
belief, highest, largest = 0.8 * v + 0.2 * (g - mean) ** 2 + 0.01, np.maximum(peak, power), np.maximum(0.8 * v, abs(g))
case("adabelief_updater", [g, v, m], (adam(belief), belief, mean), **second_step)
case("ams_grad_updater", [g, v, m, peak], (adam(highest), power, mean, highest), **second_step)
case("ada_max_updater", [g, v, m], (0.1 / 0.19 * mean / largest, largest, mean), **second_step)
case(
    "nadam_updater", [g, v, m], ((0.09 * mean + 0.01 * g) / 0.19 / (np.sqrt(power) + 0.01), power, mean), **second_step
)

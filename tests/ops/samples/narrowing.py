import ml_dtypes
import numpy as np

from tests.ops.samples import f32, sample
from unfreeze import ops

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
x = f32([0.3, -1.1, 500, -np.inf, np.nan])
sample(ops.narrow_cast, np.array([0.3125, -1.125, 448, -448, np.nan], E4M3), x, E4M3, smooth=False)
sample(ops.narrow_cast, np.array([0.3125, -1.125, np.nan, np.nan, np.nan], E4M3), x, E4M3, False, smooth=False)
for way, powers in {"up": [0.5, 2, 2, 4], "down": [0.25, 1, 1, 4], "nearest": [0.25, 1, 2, 4]}.items():
    sample(ops.narrow_cast, np.array(powers, E8M0), f32([0.3, 1.1, 1.5, 4]), E8M0, powers=way, smooth=False)

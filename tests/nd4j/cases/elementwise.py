import numpy as np
import scipy.special

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats

x, y, g = floats(2, 3, low=0.1, high=0.9), floats(3, low=0.3, high=2), floats(2, 3)
signed, odd = f32([-7.5, -0.5, 0, 2, 7.5]), f32([1, np.inf, np.nan])
i, j = np.int32([-7, 0, 7, 12]), np.int32([2, 0, 3, 1])

for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh", "exp", "expm1", "log"):
    case(name, [x], getattr(np, name)(x))
for name in ("log1p", "Log1p", "sqrt", "Reciprocal"):
    case(name, [x], getattr(np, name.lower())(x))
for name in ("abs", "ceil", "floor", "Floor", "rint", "sign", "square"):
    case(name, [signed], getattr(np, name.lower())(signed))
for name in ("isfinite", "isinf", "isnan"):
    case(name, [odd], getattr(np, name)(odd))
for name, expected in {
    "erf": scipy.special.erf(x),
    "erfc": scipy.special.erfc(x),
    "lgamma": scipy.special.gammaln(x),
    "digamma": scipy.special.psi(x),
    "rsqrt": x**-0.5,
    "neg": -x,
    "oneminus": 1 - x,
    "timesoneminus": x - x * x,
    "tanderivative": np.cos(x) ** -2,
    "stop_gradient": x,
    "check_numerics": x,
}.items():
    case(name, [x], expected)
case("acosh", [x + 1], np.arccosh(x + 1))
case("toggle_bits", [i], ~i)
for name in ("boolean_not", "bool_not", "not"):
    case(name, [i], i == 0)
for name in ("double", "float16", "float32", "int32", "int64", "uint32", "uint64"):
    case(f"to_{name}", [j], j.astype(name))
case("cast", [signed], np.int64([-7, 0, 0, 2, 7]), i_args=[10])
case("bitcast", [x], x.view(np.int32), i_args=[9])

for name, judge in {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "realdiv": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "mod": np.mod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "Pow": np.power,
    "reversedivide": lambda x, y: y / x,
    "reversemod": lambda x, y: y % x,
    "reversesubtract": lambda x, y: y - x,
    "squaredsubtract": lambda x, y: (x - y) ** 2,
    "assign": lambda x, y: y + 0 * x,
}.items():
    case(name, [x, y], judge(x, y))
    case(f"{name}_bp", [x, y, g], finite_differences(judge, [x, y], g))
for name, judge in {
    "tf_atan2": np.arctan2,
    "igamma": scipy.special.gammainc,
    "igammac": scipy.special.gammaincc,
    "pow_pairwise": np.power,
    "max_pairwise": np.maximum,
    "min_pairwise": np.minimum,
    "set": lambda x, y: y + 0 * x,
    "copy": lambda x, y: y + 0 * x,
}.items():
    case(name, [x, y], judge(x, y))
case("zeta", [x + 2, y], scipy.special.zeta(x + 2, y))
case("polygamma", [f32([1]), f32([1])], f32([np.pi**2 / 6]))
case("betainc", [y, y + 1, x], scipy.special.betainc(y, y + 1, x))
case("axpy", [x, g], 3 * x + g, t_args=[3])
case("add", [i, f32([0.5])], f32([-6.5, 0.5, 7.5, 12.5]))
case("divide", [i, j], np.int32([-3, 0, 2, 12]))
case("floordiv", [f32([1, -1, 7]), f32([0.1, np.inf, 2])], f32([10, 0, 3]))  # NumPy gives 9 and -1
case("floordiv", [np.int32([-7, 7]), np.int32([2])], np.int32([-4, 3]))
case("rdiv_scalar", [np.float64([2, 4])], np.float64([0.5, 0.25]), t_args=[1])
case("mod", [i, j], np.int32([-1, 0, 1, 0]))
case("divide_no_nan", [f32([1, 4]), f32([0, 2])], f32([0, 2]))
for name, expected in {
    "truncatediv": [-3, 0, 0, 1, 3],
    "fmod": [-1.5, -0.5, 0, 0, 1.5],
    "remainder": [0.5, -0.5, 0, 0, -0.5],
    "amax_pairwise": [-7.5, 2, 2, 2, 7.5],
    "amin_pairwise": [2, -0.5, 0, 2, 2],
}.items():
    case(name, [signed, f32([2])], f32(expected))
for name, judge in {
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "shift_bits": np.left_shift,
    "rshift_bits": np.right_shift,
    "eps": np.equal,
}.items():
    case(name, [i, j], judge(i, j))
case("cyclic_shift_bits", [np.uint8([129]), np.int32([1])], np.uint8([3]))
case("cyclic_rshift_bits", [np.uint8([3]), np.int32([1])], np.uint8([129]))
case("bits_hamming_distance", [np.int8([-1, 5]), np.int8([0, 4])], np.int64(9))
for name in ("and", "or", "xor"):
    judge = getattr(np, f"logical_{name}")
    case(name, [i, j - 1], judge(i, j - 1))
    case(f"boolean_{name}", [i > 0, j > 1], judge(i > 0, j > 1))
    case(f"{name}_scalar", [i], judge(i, 1), t_args=[1])
for pairwise, with_scalar, of_scalars, judge in [
    ("equals", "equals", "eq", np.equal),
    ("not_equals", "notequals", "neq", np.not_equal),
    ("greater", "greaterthan", "gt", np.greater),
    ("greater_equal", "greaterthanorequal", "gte", np.greater_equal),
    ("less", "lessthan", "lt", np.less),
    ("less_equal", "lessthanorequal", "lte", np.less_equal),
]:
    case(pairwise, [i, j], judge(i, j))
    case(f"{with_scalar}_scalar", [signed], judge(signed, 2), t_args=[2])
    case(f"{of_scalars}_scalar", [f32([1]), f32(2)], judge(1, 2))
case("greaterthanorequal_scalar", [i], i >= 0.5, t_args=[0.5])
for name, expected in {
    "add_scalar": signed + 2,
    "sub_scalar": signed - 2,
    "rsub_scalar": 2 - signed,
    "mul_scalar": signed * 2,
    "div_scalar": signed / 2,
    "fmod_scalar": np.fmod(signed, 2),
    "remainder_scalar": f32([0.5, -0.5, 0, 0, -0.5]),
    "max_scalar": signed.clip(2),
    "setvalorless_scalar": signed.clip(2),
    "scalar_min": signed.clip(None, 2),
    "set_scalar": np.full_like(signed, 2),
    "pow": signed**2,
    "_powderivative": 2 * signed,
    "step": f32(signed > 2),
    "not_scalar": signed != 2,
    "eps_scalar": signed == 2,
}.items():
    case(name, [signed], expected, t_args=[2])
case("rdiv_scalar", [x, np.array([2.0])], 2 / x)
case("log_x", [x], np.log2(x), t_args=[2])
case("replace_nans", [odd], f32([1, np.inf, 5]), t_args=[5])

case("select", [np.array([True, False]), x, g], np.stack([x[0], g[1]]))
case("match_condition_transform", [signed], abs(signed) > 1, t_args=[1, 1e-5, 7])
case("cas", [signed], f32([9, 9, 0, 2, 7.5]), t_args=[0, 9, 1e-5, 2])
case("cas", [f32([-1, 1]), f32([5, -5])], f32([-1, -5]), t_args=[0, 9, 1e-5, 2])
case("car", [f32([-1, 1]), f32([5, -5])], f32([5, 1]), t_args=[0, 9, 1e-5, 2])
case("round", [f32([-2.5, -0.4, 0.5, 1.5, 2.6, np.inf])], f32([-3, 0, 1, 2, 3, np.inf]))
case("setrange", [f32([1.5, 3.3])], f32([1.5, 7]), t_args=[1, 3])
case("stabilize", [f32([-9, 1, 9])], f32([-1.8964889, 1, 1.8964889]), t_args=[2])
case("clipbyvalue", [signed], signed.clip(-1, 3), t_args=[-1, 3])
case("fake_quant_with_min_max_vars", [signed], f32([-1, 0, 0, 2, 2]), t_args=[-1, 2], i_args=[2])
case(
    "fake_quant_with_min_max_vars_per_channel", [f32([[1.2] * 2]), f32([0, 0]), f32([3, 6])], f32([[1, 2]]), i_args=[2]
)
case("compare_and_bitpack", [f32([[1, 0, 0, 0, 0, 0, 1, 1]]), f32(0.5)], np.uint8([[131]]))
case("Assert", [np.array(True)], np.array(True))
case("noop", [], ())

import numpy as np
from scipy.special import expit

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats
from tests.ops.samples.activations import JUDGES, elu

x, g = floats(2, 5, low=-4, high=7), floats(2, 5)


def family(judge, names, bp=None, derivative=None, **options):
    for name in names.split():
        case(name, [x], f32(judge(x.astype(np.float64))), **options)
    if bp:
        case(bp, [x, g], finite_differences(judge, [x], g), **options)
    if derivative:
        case(derivative, [x], finite_differences(judge, [x], np.ones_like(x)), **options)


family(expit, "sigmoid", "sigmoid_bp", "_sigmoidderivative")
family(np.tanh, "tanh", "tanh_bp", "_tanhderivative")
family(JUDGES["selu"], "selu", "selu_bp", "seluderivative")
family(JUDGES["softplus"], "softplus", "softplus_bp")
family(JUDGES["softsign"], "softsign", "softsign_bp", "softsignderivative")
family(JUDGES["log_sigmoid"], "logsigmoid")
family(JUDGES["silu"], "swish", None, "_swishderivative")
family(JUDGES["mish"], "mish", None, "_mishderivative")
family(JUDGES["hard_tanh"], "hardtanh", "hardtanh_bp", "hardtanhderivative")
family(JUDGES["rational_tanh"], "rationaltanh rational_tanh", "rationaltanh_bp", "rational_tanh_derivative")
family(JUDGES["rectified_tanh"], "rectifiedtanh rectified_tanh", "rectifiedtanh_bp", "rectified_tanh_derivative")
family(lambda x: (x / 5 + 0.5).clip(0, 1), "hardsigmoid hard_sigmoid", "hardsigmoid_bp", "hard_sigmoidderivative")
family(lambda x: x * expit(1.702 * x), "gelu", None, "_geluderivative")
family(JUDGES["gelu"], "precise_gelu", None, "_precise_geluderivative")
family(lambda x: x**3, "cube", "cube_bp", "cubederivative")
family(lambda x: x, "identity", "identity_bp")
family(lambda x: x.clip(0), "relu", "relu_bp")
family(lambda x: x.clip(0.5), "relu", t_args=[0.5])
family(JUDGES["relu6"], "relu6", "relu6_bp")
family(lambda x: np.maximum(x, 0.3 * x), "lrelu leakyrelu", "lrelu_bp", "leakyreluderivative", t_args=[0.3])
family(lambda x: elu(x, 0.5), "elu", "elu_bp", t_args=[0.5])
family(lambda x: x * (x > 2), "thresholdedrelu", "thresholdedrelu_bp", t_args=[2.0])
case("leakyrelu", [f32([-2, 3]), f32(0.5)], f32([-1, 3]))
case("identity_n", [x, g], (x, g))


def prelu(x, slopes):
    return np.where(x > 0, x, x * slopes[:, None])


x, slopes, g = floats(2, 3, 4), floats(3), floats(2, 3, 4)
case("prelu", [x, slopes], prelu(x, slopes), i_args=[2])
case("prelu_bp", [x, slopes, g], finite_differences(prelu, [x, slopes], g), i_args=[2])

"""Calls of SameDiff's namespaces, as `(method, arguments)`. A dict stands for a config, which its builder makes."""

import numpy as np

from tests.support.helpers import normal

x, y, square = normal(3, 4), normal(3, 4, seed=1), normal(3, 3) + 3 * np.eye(3, dtype=np.float32)
unit, other_unit = (np.float32(0.5 + 0.4 * np.tanh(item)) for item in (x, y))
one_hot, ones, bias = np.eye(4, dtype=np.float32)[:3], np.ones((3, 4), np.float32), normal(4)
image, volume, rows = normal(2, 4, 6, 6), normal(2, 2, 4, 4, 4), np.int32([2, 0, 1])
WINDOW = {"kH": 2, "kW": 3, "sH": 1, "sW": 2}
CUBE = {"kD": 2, "kH": 2, "kW": 2, "sD": 1, "sH": 1, "sW": 1}
CALLS = []


def calls(namespace, names, *arguments):
    CALLS.extend((f"{namespace}.{name}", arguments) for name in names.split())


calls("math", "abs acos asin asinh atan atanh ceil cos cosh cube erf erfc exp expm1 floor isFinite isNaN", unit)
calls("math", "log log1p neg rationalTanh reciprocal rectifiedTanh round rsqrt sign sin sinh sqrt square", unit)
calls("math", "tan tanh zeroFraction", unit)
calls("math", "add sub mul div rsub rdiv max min pow atan2 squaredDifference mod floorMod floorDiv", unit, other_unit)
calls("math", "add sub mul div rsub rdiv pow step log", unit, 0.6)
calls("math", "entropy logEntropy shannonEntropy logSumExp standardize", unit, [1])
calls("math", "asum mean norm1 norm2 normMax prod squaredNorm sum reduceMax reduceAMax countNonZero", x, [1])
calls("math", "cosineDistance cosineSimilarity euclideanDistance manhattanDistance jaccardDistance", unit, y, [1])
calls("math", "mergeAdd mergeAvg mergeMax", [x, y])
calls("math", "matrixDeterminant matrixInverse trace diagPart", square)
calls("math", "clipByValue", x, -0.5, 0.5)
calls("math", "clipByNorm", x, 1.0, [1])
calls("math", "cross", square, normal(3, 3, seed=1))
calls("math", "moments", x, [1], False)
calls("nn", "cReLU elu gelu hardSigmoid hardTanh logSigmoid logSoftmax preciseGelu selu sigmoid softmax", x)
calls("nn", "softplus softsign swish tanh", x)
calls("nn", "relu relu6", x, 0.0)
calls("nn", "leakyRelu", x, 0.2)
calls("nn", "softmax logSoftmax", x, 0)
calls("nn", "linear reluLayer", x, normal(4, 2), normal(2))
calls("nn", "biasAdd", x, bias, True)
calls("nn", "prelu", normal(2, 3, 4), bias, [1])
calls("nn", "layerNorm", x, bias, normal(4, seed=1), True, [1])
calls("nn", "batchNorm", image, bias, unit[0], x[0], y[0], 1e-3, [1])
calls("nn", "pad", x, np.int32([[1, 0], [2, 1]]), 0.5)
calls("nn", "dotProductAttention", normal(2, 4, 3), normal(2, 4, 5), normal(2, 3, 5), None, True)
for mode in ("VALID", "SAME"):
    calls("cnn", "conv2d", image, normal(2, 3, 4, 2), normal(2), WINDOW | {"paddingMode": mode})
    calls("cnn", "depthWiseConv2d", image, normal(2, 3, 4, 2), WINDOW | {"paddingMode": mode})
    calls("cnn", "maxPooling2d avgPooling2d", image, WINDOW | {"paddingMode": mode})
    calls("cnn", "conv1d", normal(2, 4, 7), normal(3, 4, 2), {"k": 3, "s": 2, "paddingMode": mode})
calls("cnn", "deconv2d", image, normal(2, 3, 2, 4), WINDOW)
calls("cnn", "separableConv2d", image, normal(2, 3, 4, 2), normal(1, 1, 8, 3), normal(3), WINDOW)
calls("cnn", "im2Col", image, WINDOW)
calls("cnn", "conv3d", volume, normal(2, 2, 2, 2, 3), CUBE | {"dataFormat": "NCDHW"})
calls("cnn", "maxPooling3d avgPooling3d", volume, CUBE | {"isNCDHW": True})
calls("cnn", "upsampling2d", image, 2, 2, True)
calls("cnn", "spaceToDepth depthToSpace", image, 2, "NCHW")
calls("cnn", "localResponseNormalization", image, {"alpha": 0.1, "beta": 0.5, "bias": 1.0, "depth": 1})
calls("rnn", "gru", normal(5, 2, 3), normal(2, 4), normal(3, 12), normal(4, 12), normal(12))
GRU = {"ruWeight": normal(7, 8), "cWeight": normal(7, 4), "ruBias": normal(8), "cBias": bias}
calls("rnn", "gruCell", normal(2, 3), normal(2, 4), GRU)
LSTM = {"weights": normal(3, 16), "rWeights": normal(4, 16), "bias": normal(16)}
GATES = {"gateAct": "SIGMOID", "cellAct": "TANH", "outAct": "TANH", "retFullSequence": True}
for layout in ("TNS", "NTS"):
    calls("rnn", "lstmLayer", normal(5, 2, 3), LSTM, GATES | {"lstmdataformat": layout, "directionMode": "FWD"})
for reduction in ("SUM", "MEAN_BY_NONZERO_WEIGHT_COUNT"):
    calls("loss", "absoluteDifference hingeLoss meanSquaredError", one_hot, x, ones, reduction)
    calls("loss", "meanPairwiseSquaredError", one_hot, x, ones[:, :1], reduction)
    calls("loss", "huberLoss logLoss sigmoidCrossEntropy", one_hot, unit, ones, reduction, 0.1)
    calls("loss", "softmaxCrossEntropy", one_hot, x, np.ones(3, np.float32), reduction, 0.1)
calls("loss", "l2Loss", x)
calls("loss", "sparseSoftmaxCrossEntropy", x, rows)
calls("linalg", "cholesky", square @ square.T)
calls("linalg", "solve matmul mmul", square, x)
calls("bitwise", "and or xor leftShift rightShift", rows, rows + 1)
calls("image", "rgbToHsv rgbToYiq rgbToYuv", unit.T.reshape(2, 2, 3))
calls("image", "adjustContrast adjustSaturation", unit.T.reshape(2, 2, 3), 0.5)
calls("sd", "transpose shape size rank zerosLike onesLike identity", x)
calls("sd", "gte gt lt lte eq neq", x, y)
calls("sd", "sum mean max min prod argmax argmin", x, True, [1])
calls("sd", "variance standardDeviation", x, True, False, [1])
calls("sd", "cumsum cumprod", x, False, True, [1])
calls("sd", "concat stack", 1, [x, y])
calls("sd", "gather", x, rows, 0)
calls("sd", "reshape", x, [2, 6])
calls("sd", "permute", x, [1, 0])
calls("sd", "tile", x, [2, 1])
calls("sd", "reverse", x, [1])
calls("sd", "expandDims", x, 1)
calls("sd", "slice", x, [1, 1], [2, 2])
calls("sd", "stridedSlice", x, [0, 1], [3, 4], [2, 1])
calls("sd", "scatterAdd scatterSub", x, rows, y)
calls("sd", "unsortedSegmentSum unsortedSegmentMean", x, np.int32([1, 0, 1]), 2)
calls("sd", "oneHot", rows, 4)

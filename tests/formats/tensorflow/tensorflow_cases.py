"""One row for each TensorFlow op that is more than a rename: its inputs, its attributes, and what it must give."""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy.special

from tests.support.helpers import normal


@dataclass
class Row:
    op: str
    inputs: list
    expected: tuple
    """The first few outputs, with None for one that is not judged."""
    attributes: dict


ROWS = []


def tensor(value):
    """Python's numbers mean float32 and int32, as in TensorFlow."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return array
    return array.astype({"f": "float32", "i": "int32", "c": "complex64", "U": object}.get(array.dtype.kind, bool))


def row(op, inputs, *expected, **attributes):
    wanted = tuple(None if item is None else tensor(item) for item in expected)
    ROWS.append(Row(op, list(map(tensor, inputs)), wanted, attributes))


def f32(value):
    return np.array(value, np.float32)


def i32(value):
    return np.array(value, np.int32)


def i64(value):
    return np.array(value, np.int64)


def u8(value):
    return np.array(value, np.uint8)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


inf, nan, sigmoid = np.inf, np.nan, scipy.special.expit
x, y, cube, nothing = normal(3, 4), normal(3, 4, seed=1), normal(2, 3, 4), f32([])
z = (x + 1j * y).astype(np.complex64)

# Mathematics
row("Add", [["a", "b"], "c"], ["ac", "bc"])
row("AddN", [x, y, x], x + y + x)
row("Div", [[7, -7], 2], [3, -3])
row("FloorDiv", [[7, -7], 2], [3, -4])
row("FloorDiv", [1.0, 0.1], 10.0)
row("TruncateDiv", [[7.0, -7.0], 2.0], [3.0, -3.0])
row("Mod", [[7, -7], 3], [1, -1])
row("FloorMod", [[7, -7], 3], [1, 2])
row("Reciprocal", [[2.0, -4.0]], [0.5, -0.25])
row("Round", [[0.5, 1.5, -2.5]], [0.0, 2.0, -2.0])
row("Sign", [[3 + 4j, 0j]], [0.6 + 0.8j, 0j])
row("SquaredDifference", [[3 + 4j], [0j]], [25 + 0j])
row("MulNoNan", [[inf, nan, 2.0], [0.0, 0.0, 3.0]], [0.0, 0.0, 6.0])
row("Xdivy", [[0.0, 6.0], [0.0, 3.0]], [0.0, 2.0])
row("Xlogy", [[0.0, 2.0], [nan, np.e]], [0.0, 2.0])
row("Xlog1py", [[0.0, 2.0], [-1.0, np.e - 1]], [0.0, 2.0])
for op in ("Expm1", "Log1p", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"):
    row(op, [z], getattr(np, op.lower().replace("a", "arc", op.startswith("A")))(z))
row("Sigmoid", [z], 1 / (1 + np.exp(-z)))
row("Erfinv", [[-0.5, 1e-6, 0.999]], scipy.special.erfinv(f32([-0.5, 1e-6, 0.999])))
row("Ndtri", [[0.1, 0.9]], scipy.special.ndtri(f32([0.1, 0.9])))
row("ClipByValue", [x, -0.5, 0.5], x.clip(-0.5, 0.5))
row("Equal", [[1, 2], [1, 2, 3]], False, incompatible_shape_error=False)
row("NotEqual", [[1, 2], [1]], [False, True], incompatible_shape_error=False)
row("ApproximateEqual", [[1.0, 1.0], [1.05, 1.2]], [True, False], tolerance=0.1)
row("Select", [[True, False, True], x, y], np.stack([x[0], y[1], x[2]]))
row("LeftShift", [[1, 1], [3, -1]], [8, 1])
row("RightShift", [u8([128, 128]), u8([3, 200])], u8([16, 1]))
row("PopulationCount", [[7, -1]], u8([3, 32]))
row("CompareAndBitpack", [[[1.0, 0, 0, 0, 0, 0, 1, 1]], 0.5], u8([[131]]))
row("Bitcast", [x], x.view(np.int32), type=np.int32)
row("Cast", [z], x, DstT=np.float32)
row("Cast", [np.float64(1 + 2**-23 + 0.75 * 2**-23)], f32(1 + 2**-23), DstT=np.float32, Truncate=True)
row("Bucketize", [[-1.0, 0.0, 5.0, 20.0]], [0, 1, 1, 2], boundaries=[0.0, 10.0])
row("TanhGrad", [np.tanh(x), y], y / np.cosh(x) ** 2)
row("SigmoidGrad", [sigmoid(x), y], y * sigmoid(x) * sigmoid(-x))
row("SqrtGrad", [3.0, 12.0], 2.0)
row("RsqrtGrad", [0.5, 16.0], -1.0)
row("ReciprocalGrad", [0.5, 8.0], -2.0)

# Reductions, ranks and counts
row("Sum", [cube, [0, -1]], cube.sum((0, 2), keepdims=True), keep_dims=True)
row("Sum", [x, i32([])], x)
row("Mean", [[[-3, -4], [3, 4]], 1], [-3, 3])
row("EuclideanNorm", [[3, 4], 0], 5)
row("ArgMax", [x, 1], i32(x.argmax(1)), output_type=np.int32)
row("ArgMax", [[False, True], 0], i64(1))
row("ArgMin", [x, 0], x.argmin(0))
row("Cumprod", [[2, 3, 4], 0], [12, 4, 1], exclusive=True, reverse=True)
row("CumulativeLogsumexp", [x, 1], np.logaddexp.accumulate(x, 1))
row("CumulativeLogsumexp", [[0.0, 0.0, 0.0], 0], [np.log(2), 0.0, -inf], exclusive=True, reverse=True)
row("TopKV2", [[1.0, 3.0, 3.0, 2.0], 3], [3.0, 3.0, 2.0], [1, 2, 3])
row("ApproxTopK", [[1.0, 3.0, 2.0]], [1.0, 2.0], [0, 2], k=2, is_max_k=False)
row("InTopK", [[[1.0, 3.0, 2.0]] * 2, [0, 2]], [False, True], k=2)
row("NthElement", [[1.0, 4.0, 2.0, 3.0], 1], 3.0, reverse=True)
row("LowerBound", [[[1, 2, 2, 3]], [[2, 4]]], [[1, 4]])
row("UpperBound", [[[1, 2, 2, 3]], [[2, 0]]], [[3, 0]])
row("UniqueWithCounts", [[5, 1, 5]], [5, 1], [0, 1, 0], [2, 1])
row("UniqueV2", [[[2, 1, 2], [0, 0, 0]], [1]], [[2, 1], [0, 0]], i64([0, 1, 0]), out_idx=np.int64)
row("ListDiff", [[1, 2, 3, 2], [1, 3]], [2, 2], [1, 3])
row("Bincount", [[1, 1, 2, 9], 3, nothing], [0.0, 2.0, 1.0])
row("DenseBincount", [[[0, 0], [1, 7]], 2, [[1.0, 2.0], [3.0, 4.0]]], [[3.0, 0.0], [0.0, 3.0]])
row("DenseBincount", [[1, 1], 3, nothing], [0.0, 1.0, 0.0], binary_output=True)
row("HistogramFixedWidth", [[-1.0, 1.5, 9.0], [0.0, 3.0], 3], [1, 1, 1])

# Arrays
row("ShapeN", [x, cube], i64([3, 4]), i64([2, 3, 4]), out_type=np.int64)
row("Rank", [cube], 3)
row("Reshape", [np.zeros((2, 0, 3), np.float32), [0, -1]], np.zeros((0, 6), np.float32))
row("EnsureShape", [x], x, shape=(None, 4))
row("ConjugateTranspose", [z, [1, 0]], z.conj().T)
row("Reverse", [x, [False, True]], x[:, ::-1])
row("Roll", [x, [1, 2, -1], [0, 1, 1]], np.roll(x, (1, 1), (0, 1)))
row("Concat", [1, x, y], np.hstack([x, y]))
row("ConcatOffset", [1, [2, 3], [2, 5], [2, 1]], [0, 0], [0, 3], [0, 8])
row("BroadcastArgs", [[3, 1], [2, 1, 0]], [2, 3, 0])
row("BroadcastGradientArgs", [[3, 1], [2, 1, 4]], [0, 2], [1])
row("Slice", [x, [1, 1], [-1, 2]], x[1:, 1:3])
row("StridedSlice", [[[1, 2, 3]], [0, 0], [0, 1], [1, 1]], [1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
row("StridedSlice", [cube, [0, 0, -1], [0, 0, 0], [1, 1, -2]], cube[..., None, :0:-2], ellipsis_mask=1, new_axis_mask=2)
row("TensorStridedSliceUpdate", [[0, 0, 0, 0], [3], [0], [-2], [7, 8]], [0, 8, 0, 7])
row("StridedSliceGrad", [[2, 2], [1], [2], [1], [7.0, 8.0]], [[0.0, 0.0], [7.0, 8.0]], shrink_axis_mask=1)
row("SplitV", [x, [1, -1], 1], x[:, :1], x[:, 1:], num_split=2)
row("OneHot", [[1, -1], 2, "on", "off"], [["off", "off"], ["on", "off"]], axis=0)
row("Empty", [[2]], [0, 0], dtype=np.int32, init=True)
row("RaggedRange", [[2, 5, 8], [4, 5, 3], [1, 1, -3]], i64([0, 2, 2, 4]), [2, 3, 8, 5])
row("UnravelIndex", [[2, 5, 7], [3, 3]], [[0, 1, 2], [2, 2, 1]])
row("PadV2", [x, [[1, 0], [0, 2]], 5.0], np.pad(x, [(1, 0), (0, 2)], constant_values=5))
row("MirrorPad", [[1, 2, 3], [[2, 1]]], [2, 1, 1, 2, 3, 3], mode="SYMMETRIC")
row("MirrorPadGrad", [[1.0, 2.0, 4.0, 8.0], [[1, 0]]], [2.0, 5.0, 8.0], mode="REFLECT")
row("ReverseSequence", [[[1, 2, 3], [4, 5, 6]], [2, 3]], [[2, 1, 3], [6, 5, 4]], seq_dim=1)
row("SpaceToBatchND", [[[1, 2, 3]], [2], [[0, 1]]], [[1, 3], [2, 0]])
row("BatchToSpaceND", [[[1, 3], [2, 0]], [2], [[0, 1]]], [[1, 2, 3]])
row("SpaceToBatch", [counting(1, 2, 2, 1), [[0, 0], [0, 0]]], counting(4, 1, 1, 1), block_size=2)
row("BatchToSpace", [counting(4, 1, 1, 1), [[1, 0], [0, 0]]], counting(1, 2, 2, 1)[:, 1:], block_size=2)
row("SpaceToDepth", [counting(1, 2, 2, 2)], counting(1, 1, 1, 8), block_size=2)
row("DepthToSpace", [counting(1, 1, 1, 8)], counting(1, 2, 2, 2), block_size=2)
row("DataFormatDimMap", [[1, -1]], [2, 1])
row("DataFormatVecPermute", [[1, 2, 3, 4]], [1, 4, 2, 3])

# Indexing
row("GatherV2", [x, [[3], [0], [1]], 1], np.take_along_axis(x, i64([[3], [0], [1]]), 1), batch_dims=1)
row("GatherNd", [x, [[2], [7]]], np.stack([x[2], 0 * x[0]]), bad_indices_policy="IGNORE")
row("ScatterNd", [[[1], [1], [9]], [1, 2, 4], [3]], [0, 3, 0], bad_indices_policy="IGNORE")
row("TensorScatterSub", [[5, 5], [[1], [1]], [1, 2]], [5, 2])
row("TensorScatterMax", [[5, 5], [[0], [1]], [1, 7]], [5, 7])
row("ScatterDiv", [[12.0, 5.0], [0, 0], [2.0, 3.0]], [2.0, 5.0])
row("InplaceSub", [[5, 5], [1], [2]], [5, 3])
row("DynamicStitch", [[0, 2], [1], [10, 30], [20]], [10, 20, 30])
row("SegmentMax", [[-1.0, -2.0, -3.0], [0, 0, 2]], [-1.0, 0.0, -3.0])
row("UnsortedSegmentMin", [[1.0, 2.0], [1, -1], 2], [np.finfo("f").max.item(), 1.0])
row("SparseSegmentSqrtNWithNumSegments", [[1.0, 2.0], [1, 1, 1, 1], [1, 1, 1, 1], 3], [0.0, 4.0, 0.0])
row("SparseToDense", [[0, 2], [4], 7, -1], [7, -1, 7, -1])
row("SparseTensorDenseMatMul", [i64([[0, 1]]), [2.0], i64([3, 2]), x], np.stack([0 * x[0], 2 * x[0]]), adjoint_a=True)
row("SparseReshape", [i64([[1, 1]]), i64([2, 3]), i64([-1, 2])], i64([[2, 0]]), i64([3, 2]))

# Layers
image, (scale, shift, mean), variance = normal(2, 4, 5, 4), normal(3, 4, seed=2), f32([1, 2, 3, 4])
centre, spread = image.mean((0, 1, 2)), image.var((0, 1, 2))
row("LeakyRelu", [[-1.0, 1.0]], [-0.2, 1.0])
row("BiasAdd", [cube, x[:, 0]], cube + x[:, :1], data_format="NCHW")
row("BiasAddGrad", [cube], cube.sum((0, 1)))
row("Relu6Grad", [[1.0, 1.0, 1.0], [-1.0, 3.0, 6.0]], [0.0, 1.0, 0.0])
row("EluGrad", [[2.0, 2.0], [-0.5, 3.0]], [1.0, 2.0])
row("SeluGrad", [[1.0, 1.0], [-1.0, 3.0]], [0.7580993, 1.050701])
row("SoftsignGrad", [8.0, -1.0], 2.0)
inferred = (image - mean) / np.sqrt(variance + 1e-4) * scale + shift
row("FusedBatchNormV3", [image, scale, shift, mean, variance], inferred, mean, variance, is_training=False)
row(
    "FusedBatchNormV3",
    [image, scale, shift, mean, variance],
    (image - centre) / np.sqrt(spread + 1e-4) * scale + shift,
    (mean + centre) / 2,
    (variance + spread * 40 / 39) / 2,
    exponential_avg_factor=0.5,
)
row(
    "FusedBatchNormGrad",
    [image, image, scale, mean, variance],
    image * scale / np.sqrt(variance + 1e-4),
    (image * (image - mean)).sum((0, 1, 2)) / np.sqrt(variance + 1e-4),
    image.sum((0, 1, 2)),
    is_training=False,
)
row("LRN", [[[[[1.0, 2.0, 2.0]]]]], [[[[1 / 6**0.5, 2 / 10**0.5, 2 / 3]]]], depth_radius=1)
chances, hot = scipy.special.softmax(x, 1), np.eye(4, dtype=np.float32)[[1, 0, 3]]
row("SoftmaxCrossEntropyWithLogits", [x, hot], -(hot * np.log(chances)).sum(1), chances - hot)
row("SparseSoftmaxCrossEntropyWithLogits", [x, [1, 0, 3]], -(hot * np.log(chances)).sum(1), chances - hot)
row("FakeQuantWithMinMaxArgs", [[-1.0, 1.4, 9.0]], [0.0, 1.0, 3.0], min=0.0, max=3.0, num_bits=2)
row("FakeQuantWithMinMaxVarsGradient", [[1.0, 2.0, 4.0], [-1.0, 1.4, 9.0], 0.0, 3.0], [0.0, 2.0, 0.0], 1.0, 4.0)
row("QuantizeAndDequantizeV2", [[-1.0, 0.4, 3.0], 0.0, 0.0], [-1.0, 0.0, 3.0], num_bits=3)
row("QuantizeAndDequantizeV4", [[-9.0, 1.4, 9.0], -4.0, 6.0], [-8.0, 2.0, 6.0], num_bits=3, range_given=True)


# Convolution and pooling
def correlate(image, weight, widths=((0, 0), (0, 0)), stride=1):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(0, 0), *widths, (0, 0)]), weight.shape[:2], (1, 2)
    )
    return np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], weight)


def jacobian_product(linear, shape, cotangent):
    basis = np.eye(np.prod(shape), dtype=np.float32).reshape(-1, *shape)
    return f32([np.vdot(linear(unit), cotangent) for unit in basis]).reshape(shape)


weight, halves, g = normal(2, 3, 4, 2), normal(2, 3, 2, 4), normal(2, 2, 3, 2)
same, valid = {"strides": [1, 2, 2, 1], "padding": "SAME"}, {"strides": [1, 1, 1, 1], "padding": "VALID"}
widths = (0, 0), (1, 1)
row("Conv2D", [image, weight], correlate(image, weight, widths, 2), **same)
row(
    "Conv2D",
    [np.moveaxis(image, 3, 1), weight],
    np.moveaxis(correlate(image, weight, [(1, 0), (0, 2)]), 3, 1),
    strides=[1, 1, 1, 1],
    padding="EXPLICIT",
    explicit_paddings=[0, 0, 0, 0, 1, 0, 0, 2],
    data_format="NCHW",
)
grouped = [correlate(image[..., at : at + 2], halves[..., at : at + 2]) for at in (0, 2)]
row("Conv2D", [image, halves], np.concatenate(grouped, 3), **valid)
row("Conv", [image[None], weight], correlate(image, weight)[None], batch_dims=2, **valid)
by_channel = [correlate(image[..., at, None], weight[:, :, at, None]) for at in range(4)]
row("DepthwiseConv2dNative", [image, weight], np.concatenate(by_channel, 3), **valid)
by_image = jacobian_product(lambda unit: correlate(unit, weight, widths, 2), image.shape, g)
row("Conv2DBackpropInput", [image.shape, weight, g], by_image, **same)
row("Conv2DBackpropInput", [[4, 5], weight, g], by_image, **same)
by_weight = jacobian_product(lambda unit: correlate(image, unit, widths, 2), weight.shape, g)
row("Conv2DBackpropFilter", [image, weight.shape, g], by_weight, **same)
mirrored = correlate(np.pad(image, [(0, 0), (1, 1), (0, 0), (0, 0)], "reflect"), weight)
row("FusedPadConv2D", [image, [[0, 0], [1, 1], [0, 0], [0, 0]], weight], mirrored, mode="REFLECT", **valid)
grid, pairs = counting(1, 3, 3, 1), {"ksize": [1, 2, 2, 1], **same}


def picture(*rows):
    return f32(rows)[None, :, :, None]


row("Dilation2D", [grid, [[[9.0], [0.0]]]], picture([9], [12], [15]), rates=[1, 1, 2, 1], **valid)
row("ExtractImagePatches", [grid], [[[[0.0, 2, 6, 8]]]], ksizes=[1, 2, 2, 1], rates=[1, 2, 2, 1], **valid)
row("AvgPool", [grid], picture([2, 3.5], [6.5, 8]), **pairs)
row("AvgPoolGrad", [grid.shape, picture([4, 2], [0, 1])], picture([1, 1, 1], [1, 1, 1], [0, 0, 1]), **pairs)
row("MaxPoolV2", [-grid, [1, 2, 2, 1], [1, 2, 2, 1]], -picture([0, 2], [6, 8]), padding="SAME")
across = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}
row("MaxPool", [image], image.reshape(2, 4, 5, 2, 2).max(4), **across)
row(
    "MaxPoolGrad",
    [grid, picture([4, 5], [7, 8]), picture([1, 2], [3, 4])],
    picture([0, 0, 0], [0, 1, 2], [0, 3, 4]),
    **pairs,
)
last = counting(2, 2, 2, 2)[:, 1:, 1:]
row("MaxPoolWithArgmax", [counting(2, 2, 2, 2)], last, i64(last), include_batch_in_index=True, **pairs)

# Sequences
hidden, cell, gates, bias = normal(3, 2), normal(3, 2, seed=1), normal(6, 8), normal(8)
peepholes = list(normal(3, 2, seed=2))


def lstm_step(order, forget_bias, peepholes):
    sums = dict(zip(order, np.split(np.hstack([x, hidden]) @ gates + bias, 4, 1), strict=True))
    i, f = sigmoid(sums["i"] + cell * peepholes[0]), sigmoid(sums["f"] + forget_bias + cell * peepholes[1])
    state = i * np.tanh(sums["c"]) + f * cell
    o = sigmoid(sums["o"] + state * peepholes[2])
    return i, state, f, o, np.tanh(sums["c"]), np.tanh(state), o * np.tanh(state)


row("LSTMBlockCell", [x, cell, hidden, gates, *peepholes, bias], *lstm_step("icfo", 1, peepholes), use_peephole=True)
first = np.stack([lstm_step("ifco", 0, (0, 0, 0))[-1], 0 * hidden])
row("BlockLSTMV2", [i64(1), np.stack([x, y]), cell, hidden, gates, *peepholes, bias], *[None] * 6, first)
reset, update = np.split(sigmoid(np.hstack([x, hidden]) @ gates[:, :4] + bias[:4]), 2, 1)
new = np.tanh(np.hstack([x, hidden * reset]) @ gates[:, 6:] + bias[6:])
mixed = update * hidden + (1 - update) * new
row("GRUBlockCell", [x, hidden, gates[:, :4], gates[:, 6:], bias[:4], bias[6:]], reset, update, new, mixed)


def ctc_loss(chances, labels):
    paths = itertools.product(range(4), repeat=len(chances))
    spelling = [path for path in paths if [label for label, _ in itertools.groupby(path) if label != 3] == labels]
    return -np.log(sum(chances[range(len(path)), path].prod() for path in spelling))


twice, listed = np.stack([x, x], 1), i64([[0, 0], [0, 1], [1, 0]])
row("CTCLoss", [twice, listed, [1, 1, 2], [3, 2]], f32([ctc_loss(chances, [1, 1]), ctc_loss(chances[:2], [2])]))
collapsed = f32([ctc_loss(chances, [1]), ctc_loss(chances, [1])])
row("CTCLoss", [twice, listed, [1, 1, 1], [3, 3]], collapsed, preprocess_collapse_repeated=True)
spelled = 30 * np.eye(3, dtype=np.float32)[[[1, 0], [1, 1], [2, 1], [1, 1]]]
decoded = listed, i64([1, 1, 0]), i64([2, 2])
row("CTCGreedyDecoder", [spelled, [4, 1]], *decoded, [[-120.0], [-30.0]], merge_repeated=True)
row("CTCBeamSearchDecoder", [spelled, [4, 1]], *decoded, beam_width=4, top_paths=1, merge_repeated=False)
row("CTCBeamSearchDecoder", [spelled, [4, 1]], listed[::2], i64([1, 0]), i64([2, 1]), beam_width=4, top_paths=1)

# Linear algebra
square, numbered = normal(3, 3), counting(3, 4)
positive = square @ square.T + np.eye(3, dtype=np.float32)
row("MatMul", [x, y], x.T @ y, transpose_a=True)
row("BatchMatMulV2", [z[None], z], (z @ z.conj().T)[None], adj_y=True)
row("BatchMatMulV3", [np.int8([[100]]), np.int8([[100]])], [[10000]], Tout=np.int32)
row("Einsum", [cube, x], np.einsum("bij,kj->bik", cube, x), equation="...ij,kj->...ik")
row("Diag", [x], np.diag(x.ravel()).reshape(3, 4, 3, 4))
row("DiagPart", [counting(2, 2, 2, 2)], [[0.0, 5.0], [10.0, 15.0]])
band = [[-1.0, 2.0, 7.0], [1.0, 6.0, 11.0], [0.0, 5.0, 10.0], [4.0, 9.0, -1.0]]
row("MatrixDiagPartV3", [numbered, [-1, 2], -1.0], band)
row("MatrixDiagPartV2", [numbered, [1, 2], -1.0], [[2.0, 7.0, -1.0], [1.0, 6.0, 11.0]])
row("MatrixSetDiagV3", [0 * numbered, band, [-1, 2]], np.tril(np.triu(numbered, -1), 2))
row("MatrixDiagV3", [band, [-1, 2], 3, 4, 0.0], np.tril(np.triu(numbered, -1), 2))
row("MatrixDiagV3", [[1, 2], 1, -1, -1, 9], [[9, 1, 9], [9, 9, 2], [9, 9, 9]])
row("Cholesky", [np.tril(positive)], np.linalg.cholesky(positive))
row("SelfAdjointEigV2", [np.tril(positive)], np.linalg.eigvalsh(positive), compute_v=False)
row("Svd", [x], np.linalg.svd(x)[1], compute_uv=False)
row("Lu", [[[1.0, 2.0], [2.0, 2.0]]], [[2.0, 2.0], [0.5, 1.0]], [1, 0])
row("LogMatrixDeterminant", [square], *map(f32, np.linalg.slogdet(square)))
row("MatrixInverse", [square], np.linalg.inv(square.T), adjoint=True)
row("MatrixSolve", [square, x], np.linalg.solve(square.T, x), adjoint=True)
row("MatrixTriangularSolve", [positive, x], np.linalg.solve(np.tril(positive).T, x), adjoint=True)
row("MatrixSolveLs", [square.T, x, np.float64(1)], np.linalg.solve(positive, square @ x))
tridiagonal = np.diag(x[0, :-1], 1) + np.diag(x[1]) + np.diag(x[2, 1:], -1)
row("TridiagonalMatMul", [x[:1], x[1:2], x[2:], y.T], tridiagonal @ y.T)
row("TridiagonalSolve", [x, y.T], np.linalg.solve(tridiagonal, y.T))
row("FFT2D", [z], np.fft.fft2(z))
row("IFFT", [z], np.fft.ifft(z))
row("RFFT2D", [cube, [2, 3]], np.fft.rfft2(cube, (2, 3)))
row("IRFFT2D", [np.fft.rfft2(x), [3, 4]], x)

# Images
ramp = picture([0, 4])
row("ResizeBilinear", [u8(ramp), [1, 4]], picture([0, 2, 4, 4]))
row("ResizeBilinear", [ramp, [1, 4]], picture([0, 1, 3, 4]), half_pixel_centers=True)
row("ResizeBilinearGrad", [picture([1, 2, 4]), ramp], picture([2, 5]), align_corners=True)
row("ResizeNearestNeighbor", [i32(ramp), [1, 3]], i32(picture([0, 4, 4])), align_corners=True)
row("ResizeNearestNeighborGrad", [picture([1, 2, 4, 8]), [1, 2]], picture([3, 12]))
shrink = [picture([0, 7, 14, 21]), [1, 2], [1.0, 0.5], [0.0, 0.0]]
row("ScaleAndTranslate", shrink, picture([5, 16]), kernel_type="triangle")
row("ScaleAndTranslate", [grid, [1, 3], [1.0, 1.0], [-1.0, 1.0]], picture([0, 3, 4]))
moved = [picture([1, 2, 3]), [[1.0, 0, -1.5, 0, 1, 0, 0, 0]], [1, 3], 9.0]
row("ImageProjectiveTransformV3", moved, picture([9, 5, 1.5]), interpolation="BILINEAR")
row("ImageProjectiveTransformV3", moved, picture([2, 1, 2]), interpolation="NEAREST", fill_mode="REFLECT")
crop = [grid, [[0.5, 0.5, 0.5, 1.5]], [0], [1, 3]]
row("CropAndResize", crop, picture([4, 5, -1]), extrapolation_value=-1.0)
row("AdjustContrastv2", [ramp, 2.0], picture([-2, 6]))
row("DrawBoundingBoxesV2", [grid, [[[0.0, 0, 1, 1]]], [[9.0] * 4]], picture([9, 9, 9], [9, 4, 9], [9, 9, 9]))
boxes, scores = [[0.0, 0, 1, 1], [0, 0, 1, 0.75], [2, 2, 3, 3]], [0.9, 0.8, 0.1]
row("NonMaxSuppression", [boxes, scores, 3], [0, 1, 2], iou_threshold=0.8)
row("NonMaxSuppressionV4", [boxes, scores, 3, 0.5, 0.0], [0, 2, 0], 2, pad_to_max_output_size=True)
row("NonMaxSuppressionV5", [boxes, scores, 3, 0.5, 0.2, 0.5], [0, 1], [0.9, 0.8 * np.exp(-(0.75**2)).item()], 2)
row(
    "CombinedNonMaxSuppression",
    [f32(boxes)[None, :, None], [[[0.9, 0.0], [0.8, 0.7], [0.3, 0.0]]], 2, 4, 0.5, 0.1],
    [[boxes[0], boxes[1], [1.0] * 4, [0.0] * 4]],
    [[0.9, 0.7, 0.3, 0.0]],
    [[0.0, 1.0, 0.0, 0.0]],
    [3],
)

# Stateless draws. The first is the known answer that Philox's authors publish for a key and a counter of 0.
state = [np.zeros(1, np.uint64), np.zeros(2, np.uint64), 1]
words = np.uint32([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
fractions = f32(words % 2**23 / 2**23)
row("StatelessRandomUniformFullIntV2", [[4], *state], words, dtype=np.uint32)
row("StatelessRandomUniformV2", [[3], *state], fractions[:3])
row("StatelessRandomUniformIntV2", [[2, 2], *state, -3, 7], i32(words % 10).reshape(2, 2) - 3, dtype=np.int32)
turn = 2 * np.pi * fractions[1]
row("StatelessRandomNormalV2", [[2], *state], np.sqrt(-2 * np.log(fractions[0])) * f32([np.sin(turn), np.cos(turn)]))
row(
    "StatelessRandomNormal",
    [[2, 3], [1, 2]],
    [[0.5441101, 0.20738031, 0.07356433], [0.04643455, -1.30159, -0.95385665]],
)

# Strings
row("StringJoin", [["a", "b"], "c"], ["a-c", "b-c"], separator="-")
row("ReduceJoin", [[["a", "b"], ["c", "d"]], [0, 1]], "a,c,b,d", separator=",")
row("StringLength", [["é"]], [2])
row("StringUpper", [["é"]], ["É"], encoding="utf-8")
row("StringToNumber", [["12"]], [12], out_type=np.int32)
row("AsString", [[1.5]], ["001.50"], precision=2, width=6, fill="0")
row("AsString", [[True, False]], ["true", "false"])
row("StaticRegexFullMatch", [["aa", "ab"]], [True, False], pattern="a+")
row("StringSplitV2", [["a,", "b"], ","], listed, ["a", "", "b"], i64([2, 2]))
row("StringSplit", [[",a,,c", "b"], ","], listed, ["a", "c", "b"], i64([2, 2]))

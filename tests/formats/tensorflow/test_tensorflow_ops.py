"""TensorFlow's ordinary ops, each read from a GraphDef of one node."""

import numpy as np
import pytest
import scipy.stats

import unfreeze as uf
from tests.formats.tensorflow import tensorflow_text as text
from tests.formats.tensorflow.tensorflow_cases import ROWS, f32, i64, tensor
from tests.support.helpers import assert_matches, normal
from unfreeze.formats.tensorflow import reader

_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "object": "STRING"}


def type_name(dtype):
    return "DT_" + _TYPES.get(np.dtype(dtype).name, np.dtype(dtype).name.upper())


def attribute(value):
    """A tuple is a shape."""
    if isinstance(value, type | np.dtype):
        return text.Raw(f"type: {type_name(value)}")
    return text.shape(*value) if isinstance(value, tuple) else value


def constant(name, array):
    if array.dtype == object:
        content = " ".join(f'string_val: "{item}"' for item in array.flat)
    else:
        content = 'tensor_content: "' + "".join(f"\\{byte:03o}" for byte in array.tobytes()) + '"'
    return text.stored(name, type_name(array.dtype), array.shape, content)


def load(folder, op, inputs, attributes, feed=None):
    """With `feed`, each float tensor is a placeholder of unknown "batch" or unknown "rank"."""
    arrays = {f"in{number}": tensor(item) for number, item in enumerate(inputs)}
    feeds = {name: array for name, array in arrays.items() if feed and array.dtype.kind in "fc" and array.ndim}
    nodes = [constant(name, array) for name, array in arrays.items() if name not in feeds]
    for name, array in feeds.items():
        shape = {"shape": text.shape(None, *array.shape[1:])} if feed == "batch" else {}
        nodes.append(text.node(name, "Placeholder", dtype=attribute(array.dtype), **shape))
    nodes.append(text.node("out", op, *arrays, **{name: attribute(value) for name, value in attributes.items()}))
    return text.load(folder, *nodes), feeds


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.op)
def test_op_gives_what_its_documentation_says(row, tmp_path):
    wanted = {f"out:{number}": item for number, item in enumerate(row.expected) if item is not None}
    for feed in (None, "batch", "rank"):
        graph, feeds = load(tmp_path, row.op, row.inputs, row.attributes, feed)
        got = graph.run(feeds, outputs=list(wanted), engine="reference")
        for name, want in wanted.items():
            assert_matches(got[name], want)


COUNT, SEED, FLOAT = 2000, [3, 4], {"dtype": np.float32}
STATE = [np.uint64([5]), np.uint64([0, 6]), 1]
DRAWS = [
    ("RandomUniform", [[COUNT]], FLOAT, scipy.stats.uniform()),
    ("RandomUniformInt", [[COUNT], -2, 5], {}, scipy.stats.randint(-2, 5)),
    ("RandomStandardNormal", [[COUNT]], FLOAT, scipy.stats.norm()),
    ("TruncatedNormal", [[COUNT]], FLOAT, scipy.stats.truncnorm(-2, 2)),
    ("ParameterizedTruncatedNormal", [[1, COUNT], [1.0], [2.0], [1.0], [5.0]], {}, scipy.stats.truncnorm(0, 2, 1, 2)),
    ("RandomGamma", [[COUNT], [3.0]], {}, scipy.stats.gamma(3)),
    ("RandomPoissonV2", [[COUNT], [4]], {}, scipy.stats.poisson(4)),
    ("Multinomial", [[[0.0, np.log(3).item()]], COUNT], {}, scipy.stats.bernoulli(0.75)),
    ("RandomShuffle", [np.arange(COUNT)], {}, scipy.stats.randint(0, COUNT)),
    ("StatelessRandomUniform", [[COUNT], SEED], {"dtype": np.float64}, scipy.stats.uniform()),
    ("StatelessTruncatedNormalV2", [[COUNT], *STATE], {}, scipy.stats.truncnorm(-2, 2)),
    ("StatelessRandomGammaV3", [[COUNT], *STATE, 3.0], FLOAT, scipy.stats.gamma(3)),
    ("StatelessRandomPoisson", [[COUNT], SEED, 4.0], FLOAT, scipy.stats.poisson(4)),
    ("StatelessRandomBinomial", [[COUNT], SEED, 9.0, 0.25], {}, scipy.stats.binom(9, 0.25)),
    ("StatelessMultinomial", [[[0.0, 0.0]], COUNT, SEED], {}, scipy.stats.bernoulli(0.5)),
    ("StatelessShuffle", [np.arange(COUNT), *STATE], {}, scipy.stats.randint(0, COUNT)),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "distribution"), DRAWS, ids=[draw[0] for draw in DRAWS])
def test_draws_follow_their_distribution_and_only_stateless_ones_repeat(op, inputs, attributes, distribution, tmp_path):
    is_stateless = op.startswith("Stateless")
    graph, _ = load(tmp_path, op, inputs, attributes if is_stateless else {**attributes, "seed": 1, "seed2": 2})
    first, second = (graph.run({}, outputs=["out"], engine="reference")["out"].ravel() for _ in range(2))
    assert first.size == COUNT
    assert np.array_equal(first, second) == is_stateless
    points = distribution.ppf([0.1, 0.3, 0.5, 0.9])
    np.testing.assert_allclose((first[:, None] <= points).mean(0), distribution.cdf(points), atol=0.045)


def test_moving_statistics_are_not_trained(tmp_path):
    inputs = [normal(2, 3, 3, 2), *f32([[1, 2], [3, 4], [5, 6], [7, 8]])]
    graph, _ = load(tmp_path, "FusedBatchNormV3", inputs, {"is_training": False})
    graph.unfreeze()
    assert [graph[f"in{number}"].kind for number in range(1, 5)] == ["parameter"] * 2 + ["constant"] * 2


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("EnsureShape", [normal(2, 3)], {"shape": (3, 3)}, "expected the shape"),
        ("MirrorPad", [[1.0, 2.0], [[1, 1]]], {"mode": "WRAP"}, "expected mode to be one of"),
        ("Conv2D", [normal(1, 2, 2, 1)] * 2, {"strides": [2, 1, 1, 1], "padding": "SAME"}, "strides to be 1 for"),
        ("Slice", [[1.0, 2.0], [1], [2]], {}, "reshape"),
        ("StringLower", ["É"], {}, "expected ASCII"),
        ("CTCLoss", [normal(1, 1, 3), i64([[0, 0], [0, 1]]), [0, 1], [1]], {}, "no more labels than frames"),
        ("CTCLoss", [normal(1, 1, 3), i64([[0, 0]]), [0], [1]], {"ctc_merge_repeated": False}, "ctc_merge_repeated"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(op, inputs, attributes, message, tmp_path):
    def run():
        graph, feeds = load(tmp_path, op, inputs, attributes, feed="batch")
        graph.run(feeds, outputs=["out"], engine="reference")

    with pytest.raises(uf.UnfreezeError, match=message):
        run()


NAMES = """
Abs AccumulateNV2 Acos Acosh Add AddN AddV2 AdjustContrastv2 AdjustHue AdjustSaturation All Any ApproximateEqual ArgMax
ArgMin Asin Asinh Assert Assign Atan Atan2 Atanh AvgPool AvgPool3D BatchMatMul BatchMatMulV2 BatchMatrixDeterminant
BatchMatrixInverse BatchMatrixSetDiag BatchToSpace BatchToSpaceND Betainc BiasAdd Bincount Bitcast BitwiseAnd BitwiseOr
BitwiseXor BlockLSTM BlockLSTMV2 BroadcastArgs BroadcastTo Cast Ceil CheckNumerics CheckNumericsV2 Cholesky ClipByValue
CompareAndBitpack Concat ConcatV2 Const Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 Copy CopyHost Cos Cosh
CropAndResize Cross Cumprod Cumsum DeepCopy DepthToSpace DepthwiseConv2dNative Diag DiagPart Digamma Dilation2D Div
DivNoNan DrawBoundingBoxesV2 DynamicPartition DynamicStitch Elu Empty Enter Equal Erf Erfc Exit Exp ExpandDims Expm1
ExtractImagePatches FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Fill Floor
FloorDiv FloorMod FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 GRUBlockCell Gather GatherNd GatherV2 Greater
GreaterEqual HSVToRGB HistogramFixedWidth Identity IdentityN If Igamma Igammac InTopK InTopKV2 Inv Invert
InvertPermutation IsFinite IsInf IsNan L2Loss LRN LSTMBlockCell LeakyRelu LeftShift Less LessEqual Lgamma LinSpace
ListDiff Log Log1p LogMatrixDeterminant LogSoftmax LogicalAnd LogicalNot LogicalOr LoopCond Lu MatMul MatrixBandPart
MatrixDeterminant MatrixDiag MatrixDiagPart MatrixInverse MatrixSetDiag MatrixSolve MatrixTriangularSolve Max MaxPool
MaxPool3D MaxPoolV2 MaxPoolWithArgmax Maximum Mean Merge Min Minimum MirrorPad Mod Mul Multinomial Neg NextIteration
NoOp NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
NonMaxSuppressionWithOverlaps NotEqual NthElement OneHot OnesLike Pack Pad PadV2 ParallelConcat ParallelDynamicStitch
Placeholder Polygamma Pow Prod RGBToHSV RaggedRange RandomCrop RandomGamma RandomPoisson RandomPoissonV2 RandomShuffle
RandomStandardNormal RandomUniform RandomUniformInt Range Rank RealDiv Reciprocal Relu Relu6 Reshape ResizeArea
ResizeBicubic ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2 RightShift Rint Roll Round Rsqrt ScatterAdd
ScatterDiv ScatterMax ScatterMin ScatterMul ScatterNd ScatterNdAdd ScatterNdSub ScatterNdUpdate ScatterSub ScatterUpdate
SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum Select Selu Shape ShapeN Sigmoid Sign Sin Sinh Size Slice
Softmax SoftmaxCrossEntropyWithLogits Softplus Softsign SpaceToBatch SpaceToBatchND SpaceToDepth
SparseSoftmaxCrossEntropyWithLogits SparseTensorDenseAdd Split SplitV Sqrt Square SquaredDifference Squeeze
StatelessRandomUniform StopGradient StridedSlice Sub Sum Svd Switch Tan Tanh TensorArrayConcat TensorArrayConcatV2
TensorArrayConcatV3 TensorArrayGather TensorArrayGatherV2 TensorArrayGatherV3 TensorArrayRead TensorArrayReadV2
TensorArrayReadV3 TensorArrayScatter TensorArrayScatterV2 TensorArrayScatterV3 TensorArraySize TensorArraySizeV2
TensorArraySizeV3 TensorArraySplit TensorArraySplitV2 TensorArraySplitV3 TensorArrayV3 TensorArrayWriteV3
TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate Tile TopK TopKV2 Transpose
TruncateDiv TruncateMod Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 Unpack UnsortedSegmentMax UnsortedSegmentMin
UnsortedSegmentProd UnsortedSegmentSum Variable VariableV2 Where While ZerosLike Zeta
"""


def test_every_op_that_samediff_imports_has_a_rule():
    assert set(NAMES.split()) - reader.supported_ops() == set()

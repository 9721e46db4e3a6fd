"""Small files for each op and option. `tools/record_tflite.py` stores what LiteRT gives for them."""

import functools
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

from tests.formats.tflite.lite_files import FORMS, Model, classifier, layer, new, type_number

RECORDED = Path(__file__).parents[2] / "data" / "tflite_results.npz"
CALLS = 3
"""Each file is called so often with the same inputs, which shows whether it keeps its state."""
CASES = {}


def build(name):
    model = Model(name)
    outputs = CASES[name](model)
    model.current = model.root.subgraphs[0]
    return model if outputs is model else model.give(outputs)


def case(function):
    CASES[function.__name__] = function
    return function


def variants(**options):
    def register(function):
        for name, settings in options.items():
            CASES[f"{function.__name__}-{name}"] = functools.partial(function, **settings)

    return register


def one(op, *inputs, gives="float32", options=None, **fields):
    """A tuple is the shape of a float input, an array is an input, and anything else an int32 or float constant."""

    def operand(m, item):
        if isinstance(item, tuple):
            return m.input(item)
        if isinstance(item, np.ndarray):
            return m.input(item.shape, item.dtype.name, item)
        return m.constant(item, "float32" if np.asarray(item).dtype.kind == "f" else "int32")

    def make(m):
        operands = [operand(m, item) for item in inputs]
        return m.op(op, operands, [m.tensor((), dtype) for dtype in gives.split()], options, **fields)

    CASES[f"{op}-{sum(name.startswith(f'{op}-') for name in CASES)}"] = make


def ints(value, dtype="int32"):
    return np.array(value, dtype)


X, IMAGE, POSITIVE = (2, 3, 4), (2, 5, 6, 4), np.float32([0.1, 1, 2.5, 9])
WIDE, BOOLS = np.float32([-7, -2.5, -0.5, 0, 0.5, 1.5, 2.5, 7]), np.array([[True, False], [True, True]])
for op in ["ABS", "NEG", "SQUARE", "EXP", "SIN", "COS", "FLOOR", "CEIL", "ROUND"]:
    one(op, WIDE)
for op in ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ELU", "HARD_SWISH"]:
    one(op, WIDE)
for op in ["LOGISTIC", "TANH", "LOG_SOFTMAX", "SIGN", "ZEROS_LIKE"]:
    one(op, X)
for op in ["SQRT", "RSQRT", "LOG"]:
    one(op, POSITIVE)
for op in ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU"]:
    one(op, X, (3, 1))
for op in ["ATAN2", "ADD_N", "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"]:
    one(op, X, X)
for op in ["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"]:
    one(op, WIDE, 0.5, gives="bool")
for op in ["FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT", "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT"]:
    one(op, ints([7, -7, 12]), ints([2, 2, 5]), gives="int32")
for number, op in enumerate(["ADD", "SUB", "MUL", "DIV"]):
    one(op, WIDE, (2, 1), options=op.title(), fused_activation_function=number)
for op in ["SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"]:
    one(op, X, [-1, 0], options="Reducer", keep_dims=op < "S")
for op in ["REDUCE_ANY", "REDUCE_ALL"]:
    one(op, BOOLS, [1], gives="bool", options="Reducer")
for op in ["SUM", "PROD", "MAX", "MIN"]:
    one(f"UNSORTED_SEGMENT_{op}", (4, 2), [2, 0, -1, 2], 3)
for op in ["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"]:
    for padding in (0, 1):
        sweep = {"padding": padding, "stride_w": 2, "stride_h": 1, "fused_activation_function": 2 * padding}
        one(op, IMAGE, options="Pool2D", filter_width=3, filter_height=2, **sweep)
for op, table in [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")]:
    for flags in [{}, {"align_corners": True}, {"half_pixel_centers": True}]:
        one(op, (1, 3, 5, 2), [7, 3], options=table, **flags)
for padding in (0, 1):
    sweep = {"padding": padding, "stride_w": 1, "stride_h": 2}
    one("CONV_2D", IMAGE, (6, 2, 3, 2), (6,), options="Conv2D", dilation_w_factor=2, **sweep)
    one("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 2, 8), (8,), options="DepthwiseConv2D", dilation_h_factor=2, **sweep)
    one("CONV_3D", (1, 4, 5, 3, 2), (2, 3, 1, 2, 3), (3,), options="Conv3D", stride_d=3, **sweep)
    height, width = (6, 4) if padding else (3, 3)
    one("TRANSPOSE_CONV", [1, height, width, 2], (2, 3, 2, 4), (1, 2, 3, 4), (2,), options="TransposeConv", **sweep)
    shape = [1, 2, height, width, 2]
    one("CONV_3D_TRANSPOSE", shape, (1, 3, 2, 2, 4), (1, 2, 2, 3, 4), options="Conv3D", stride_d=1, **sweep)
    one("MIRROR_PAD", (3, 4), [[1, 2], [2, 0]], options="MirrorPad", mode=padding)
    one("GELU", WIDE, options="Gelu", approximate=padding)
    one("FULLY_CONNECTED", X, (5, 4), (5,), options="FullyConnected", keep_num_dims=padding)
    one("CUMSUM", X, 1, options="Cumsum", exclusive=padding, reverse=not padding)
one("BATCH_MATMUL", (2, 1, 3, 4), (5, 2, 3), options="BatchMatMul", adj_x=True, adj_y=True)
one("DIV", ints([7, -7]), [2, 2], gives="int32", options="Div")
one("POW", POSITIVE, (4,))
one("LOGICAL_AND", BOOLS, BOOLS[0], gives="bool")
one("LOGICAL_OR", ~BOOLS, BOOLS[0], gives="bool")
one("LOGICAL_NOT", BOOLS, gives="bool")
one("LEAKY_RELU", WIDE, options="LeakyRelu", alpha=0.3)
one("SOFTMAX", X, options="Softmax", beta=0.5)
one("L2_NORMALIZATION", np.float32([[3, 4], [0, 0]]), options="L2Norm")
one("LOCAL_RESPONSE_NORMALIZATION", IMAGE, options="LocalResponseNormalization", radius=1, bias=2, alpha=3, beta=0.7)
one("FAKE_QUANT", WIDE, options="FakeQuant", min=-2, max=3, num_bits=4)
one("CAST", WIDE, gives="int32")
one("BITCAST", ints([1, -2]), gives="uint8")
one("SHAPE", X, gives="int64", options="Shape", out_type=type_number("int64"))
one("RANK", X, gives="int32")
one("RESHAPE", X, options="Reshape", new_shape=[4, -1])
one("RESHAPE", (1, 1), options="Reshape", new_shape=[0])
one("RESHAPE", X, ints([6, 4]))
one("SQUEEZE", (1, 3, 1), options="Squeeze", squeeze_dims=[-1])
one("SQUEEZE", (1, 3, 1), options="Squeeze")
one("EXPAND_DIMS", X, -2)
one("TRANSPOSE", X, ints([2, 0, 1]))
one("CONCATENATION", X, (2, 1, 4), options="Concatenation", axis=-2)
one("PACK", X, X, options="Pack", values_count=2, axis=-1)
one("UNPACK", X, gives="float32 " * 3, options="Unpack", num=3, axis=1)
one("SPLIT", -1, X, gives="float32 " * 2, options="Split", num_splits=2)
one("SPLIT_V", X, [1, -1], 2, gives="float32 " * 2, options="SplitV", num_splits=2)
one("SLICE", X, [1, 0, 1], [1, -1, 2])
one("STRIDED_SLICE", X, [1, 0, -1], [2, 0, 0], [1, 1, -2], options="StridedSlice", end_mask=6, shrink_axis_mask=1)
one("STRIDED_SLICE", X, [0, 0, 1], [0, 0, 3], [1, 1, 1], options="StridedSlice", ellipsis_mask=1, new_axis_mask=2)
one("STRIDED_SLICE", (5, 4), [1, 2], [3, 1], [1, 1], options="StridedSlice", offset=True)
one("PAD", (2, 3), [[1, 0], [2, 1]])
one("PADV2", (2, 3), [[1, 0], [2, 1]], 5.0)
one("DILATE", (2, 3), [2, 3], 5.0)
one("TILE", (2, 3), [2, 1])
one("FILL", [2, 3], ())
one("RANGE", ints(7), ints(0), -2, gives="int32")
one("BROADCAST_TO", (3, 1), [2, 3, 2])
one("BROADCAST_ARGS", ints([3, 1]), ints([2, 1, 4]), gives="int32")
one("REVERSE_V2", X, [1])
one("REVERSE_SEQUENCE", X, [3, 2], options="ReverseSequence", seq_dim=2)
one("SPACE_TO_DEPTH", (1, 4, 2, 3), options="SpaceToDepth", block_size=2)
one("DEPTH_TO_SPACE", (1, 2, 1, 8), options="DepthToSpace", block_size=2)
one("SPACE_TO_BATCH_ND", (1, 3, 4, 2), [2, 2], [[1, 0], [0, 2]])
one("BATCH_TO_SPACE_ND", (4, 2, 3, 1), [2, 2], [[1, 0], [0, 2]])
one("GATHER", X, [[2, 0]], options="Gather", axis=-1)
one("GATHER", X, [[2, 0], [1, 1]], options="Gather", axis=2, batch_dims=-1)
one("GATHER_ND", X, [[1, 2], [0, 0]])
one("SCATTER_ND", [[1], [3], [1]], (3, 2), [4, 2])
one("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], (2,), 7.0, options="SparseToDense")
one("DYNAMIC_UPDATE_SLICE", X, (1, 2, 2), ints([1, 2, -1]))
one("EMBEDDING_LOOKUP", ints([2, 0, 2]), (3, 2))
for combiner in range(3):
    bags = [1, 3, 0], [[0, 0], [2, 0], [2, 1]], [3, 2], [1.0, 2.0, 4.0]
    one("EMBEDDING_LOOKUP_SPARSE", *bags, (4, 2), options="EmbeddingLookupSparse", combiner=combiner)
one("HASHTABLE_LOOKUP", ints([5, 4, 1]), [1, 5], (2, 3), gives="float32 uint8")
one("SEGMENT_SUM", (4, 2), [0, 0, 1, 2])
one("ONE_HOT", ints([2, 0, -1]), 3, 5.0, -1.0, options="OneHot", axis=0)
one("SELECT", BOOLS[0], X, X)
one("SELECT_V2", BOOLS, (2,), (3, 1, 1))
one("WHERE", BOOLS, gives="int64")
one("UNIQUE", ints([4, 1, 4, 2]), gives="int32 int32", options="Unique")
one("TOPK_V2", X, 2, gives="float32 int32")
one("ARG_MAX", X, 1, gives="int32", options="ArgMax", output_type=type_number("int32"))
one("ARG_MIN", X, [-1], gives="int64", options="ArgMin", output_type=type_number("int64"))
one("BUCKETIZE", WIDE, gives="int32", options="Bucketize", boundaries=[-1, 0.5, 3])
one("MATRIX_DIAG", (2, 3))
one("MATRIX_SET_DIAG", X, (2, 3))
one("RFFT2D", X, [4, 2], gives="complex64")
for op in ["REAL", "IMAG", "COMPLEX_ABS"]:
    one(op, np.complex64([3 - 4j, 1j]))
BOXES = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0.1, 1, 1.1], [2, 2, 3, 3]]), np.float32([0.9, 0.8, 0.7, 0.2])
one("NON_MAX_SUPPRESSION_V4", *BOXES, 3, 0.5, 0.1, gives="int32 int32")
one("NON_MAX_SUPPRESSION_V5", *BOXES, 4, 0.6, 0.1, 0.5, gives="int32 float32 int32")
widths = {"edge_padding_low": [1, -1], "edge_padding_high": [0, 2], "interior_padding": [1, 0]}
one("STABLEHLO_PAD", (2, 3), 5.0, options="StablehloPad", **widths)
for form in FORMS:
    CASES[f"classifier-{form}"] = functools.partial(lambda m, form: classifier(form, model=m), form=form)


def combining(m, op):
    main, index = m.current, m.subgraph()
    pair = [m.input(()), m.input(())]
    m.give(m.op(op, pair) if op else pair[1])
    m.current = main
    return index


@variants(add={"op": "STABLEHLO_ADD"}, set={"op": None})
def scatter(m, op):
    inputs = [m.input((3, 4)), m.constant([[2], [0], [7]]), m.input((3, 2))]
    axes = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    body = {"update_computation_subgraph_index": combining(m, op), "index_vector_dim": 1}
    return m.op("STABLEHLO_SCATTER", inputs, None, "StablehloScatter", **axes, **body)


@case
def gather(m):
    inputs = [m.input(X), m.constant([[[0, 1], [1, 0]], [[9, 1], [1, 1]]])]
    axes = {"offset_dims": [1, 3], "collapsed_slice_dims": [0], "start_index_map": [1, 0], "index_vector_dim": 2}
    return m.op("STABLEHLO_GATHER", inputs, m.tensor((2, 2, 2, 2)), "StablehloGather", slice_sizes=[1, 2, 2], **axes)


@case
def reduce_window(m):
    sweep = {"window_dimensions": [2, 3], "window_strides": [1, 2], "window_dilations": [2, 1]}
    sweep |= {"base_dilations": [1, 2], "padding": [1, 0, 0, 1], "body_subgraph_index": combining(m, "STABLEHLO_ADD")}
    inputs = [m.input((4, 5)), m.constant(0, "float32")]
    return m.op("STABLEHLO_REDUCE_WINDOW", inputs, None, "StablehloReduceWindow", **sweep)


@variants(**{dtype: {"dtype": dtype} for dtype in ("int8", "uint8", "int16")})
def quantised_ops(m, dtype):
    finer, zero = (256, 0) if dtype == "int16" else (1, 120 if dtype == "uint8" else -8)

    def levels(scale=0.02):
        return m.tensor((), dtype, scale / finer, zero)

    x, y = (m.input((1, 4, 4, 2), dtype, scale=scale / finer, zero=zero) for scale in (0.02, 0.03))
    pool = {"stride_w": 2, "stride_h": 2, "filter_width": 3, "filter_height": 3}
    sweep = {"stride_w": 1, "stride_h": 1, "fused_activation_function": 3}
    return [
        m.op("ADD", [x, y], levels(0.04), "Add", fused_activation_function=1, pot_scale_int16=False),
        m.op("MUL", [x, y], levels(0.05), "Mul"),
        m.op("MEAN", [x, m.constant([1, 2])], levels(0.01), "Reducer"),
        m.op("PAD", [x, m.constant([[0, 0], [1, 0], [0, 1], [0, 0]])], levels()),
        m.op("CONCATENATION", [x, y if dtype == "uint8" else x], levels(), "Concatenation", axis=3),
        m.op("MAX_POOL_2D", [x], levels(), "Pool2D", **pool),
        m.op("AVERAGE_POOL_2D", [x], levels(), "Pool2D", **pool),
        m.op("QUANTIZE", [x], levels(0.07)),
        m.op("DEQUANTIZE", [y]),
        m.op("GREATER", [x, y], m.tensor((), "bool")) if dtype != "int16" else x,
        layer(m, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 4), dtype, 0.02 / finer, 0.04 / finer, y_zero=zero, **sweep),
    ]


@variants(int8={"dtype": "int8"}, int4={"dtype": "int4"})
def embedding(m, dtype):
    table = m.constant(m.noise((5, 4), "int8", 7), dtype, scale=[0.1, 0.2, 0.3, 0.4, 0.5])
    return m.op("EMBEDDING_LOOKUP", [m.input((3,), "int32", [4, 0, 2]), table])


@case
def signed_weights_called_unsigned(m):
    x = m.input((1, 3), value=[127, -5, 40])
    weight = m.constant(np.int8([[-100, 3, 7], [9, -8, 127]]).view(np.uint8), "uint8", scale=0.01)
    return m.op("FULLY_CONNECTED", [x, weight, m.weight(2)], None, "FullyConnected")


@case
def shared_bias(m):
    """Its own scale suits only the first layer."""
    x, bias = m.input((2, 3), "int8", scale=0.1), m.constant([900, -700], scale=0.001)
    weights = [m.weight(2, 3, dtype="int8", most=9, scale=scale) for scale in (0.01, 0.03)]
    return [m.op("FULLY_CONNECTED", [x, item, bias], m.tensor((), "int8", 0.2), "FullyConnected") for item in weights]


@case
def sums_of_levels(m):
    inputs = [m.input(shape, "int8", scale=0.1) for shape in ((2, 3, 4), (4, 2))]
    return m.op("BATCH_MATMUL", inputs, m.tensor((), "int32"), "BatchMatMul")


@case
def quantised_lstm(m):
    """Its input's share of a gate saturates."""
    x = m.input((2, 3, 5), "int8", scale=0.1, zero=-3)
    weights = [m.weight(4, width, dtype="int8", scale=scale) for width, scale in [(5, 0.01)] * 4 + [(4, 0.05)] * 4]
    biases = [m.weight(4, dtype="int32", most=500, scale=0.001) for _ in range(4)]
    states = [m.tensor((2, 4), *form, is_variable=True) for form in (("int8", 1 / 128, 2), ("int16", 2**-11))]
    steps = [m.tensor((0,), "int16", 2**-12) for _ in range(4)] + [m.tensor((0,), "int8", 1 / 128, 2)]
    inputs, y = [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1], m.tensor((), "int8", 1 / 128, 2)
    options = {"intermediates": steps, "fused_activation_function": 4}
    return m.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", **options)


@case
def blockwise(m):
    scales = m.constant(m.random.uniform(0.01, 0.03, (4, 2)), "float16")
    weight = m.constant(m.noise((4, 64), "int8", 7), "int4")
    blocks = new("BlockwiseQuantization", scales=scales, zero_points=-1, block_size=32)
    m.current.tensors[weight].quantization = new("QuantizationParameters", details_type=2, details=blocks)
    return m.op("FULLY_CONNECTED", [m.input((2, 64)), weight, -1], None, "FullyConnected")


def lstm_weights(m, coupled=False, peepholes=False, projection=False, units=4):
    def gates(*shape):
        return [-1 if coupled else m.weight(*shape), *(m.weight(*shape) for _ in range(3))]

    width = 3 if projection else units
    peeks = gates(units)[:3] if peepholes else [-1] * 3
    projects = [m.weight(width, units), m.weight(width)] if projection else [-1, -1]
    states = [m.tensor((2, size), is_variable=True) for size in (width, units)]
    return [*gates(units, 5), *gates(units, width), *peeks, *gates(units), *projects], states


LSTMS = {"plain": {}, "coupled": {"coupled": True, "peepholes": True}, "projected": {"projection": True}}
CLIPS = {"fused_activation_function": 4, "cell_clip": 0.7, "proj_clip": 0.4}


@variants(**LSTMS, normalised={"has_norms": True}, time_major={"time_major": True})
def sequence_lstm(m, time_major=False, has_norms=False, **parts):
    x, (weights, states) = m.input((3, 2, 5) if time_major else (2, 3, 5)), lstm_weights(m, **parts)
    inputs = [x, *weights, *states, *(m.weight(4) if has_norms else -1 for _ in range(4))]
    return m.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, None, "UnidirectionalSequenceLSTM", time_major=time_major, **CLIPS
    )


@variants(**LSTMS)
def lstm(m, **parts):
    x, (weights, states) = m.input((2, 5)), lstm_weights(m, **parts)
    return m.op("LSTM", [x, *weights, *states], None, "LSTM", **CLIPS)


@case
def basic_lstm(m):
    inputs = [m.input((2, 3)), m.tensor((2, 4), is_variable=True), m.weight(16, 7), m.weight(16)]
    inputs.append(m.tensor((2, 4), is_variable=True))
    return m.op("LSTM", inputs, [m.tensor() for _ in range(4)], "LSTM", fused_activation_function=4, kernel_type=1)[:2]


BOTH_WAYS = {"merged": {"merged": True}, "second": {"second": True}, "weighted": {"second": True, "weighted": True}}


@variants(**BOTH_WAYS)
def bidirectional_lstm(m, merged=False, second=False, weighted=False):
    """With merged outputs and the batch first, LiteRT's results for the second example vary from run to run."""
    shape = (3, 2, 5) if merged else (2, 3, 5)
    x, (forward, first), (backward, last) = m.input(shape), lstm_weights(m), lstm_weights(m)
    extra = [m.input(shape) if second else -1, *(m.weight(4, 5) if weighted else -1 for _ in range(8))]
    inputs, outputs = [x, *forward, *backward, *first, *last, *extra], [m.tensor() for _ in range(2 - merged)]
    options = {"merge_outputs": merged, "time_major": merged, **CLIPS}
    return m.op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, "BidirectionalSequenceLSTM", **options)


def rnn_weights(m):
    return [m.weight(4, 5), m.weight(4, 4), m.weight(4), m.tensor((2, 4), is_variable=True)]


@case
def rnn(m):
    return m.op("RNN", [m.input((2, 5)), *rnn_weights(m)], None, "RNN", fused_activation_function=1)


@case
def sequence_rnn(m):
    inputs = [m.input((2, 3, 5)), *rnn_weights(m)]
    return m.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, None, "SequenceRNN", fused_activation_function=4)


@variants(**BOTH_WAYS)
def bidirectional_rnn(m, merged=False, second=False, weighted=False):
    inputs = [m.input((3, 2, 5)), *rnn_weights(m), *rnn_weights(m), m.input((3, 2, 5)) if second else -1]
    inputs += [m.weight(4, 5) if weighted else -1 for _ in range(2)]
    outputs, options = [m.tensor() for _ in range(2 - merged)], {"merge_outputs": merged, "time_major": True}
    return m.op(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        inputs,
        outputs,
        "BidirectionalSequenceRNN",
        fused_activation_function=4,
        **options,
    )


@case
def svdf(m):
    inputs = [m.input((2, 5)), m.weight(6, 5), m.weight(6, 4), m.weight(3), m.tensor((2, 24), is_variable=True)]
    return m.op("SVDF", inputs, None, "SVDF", rank=2, fused_activation_function=1)


@case
def quantised_svdf(m):
    inputs = [m.input((2, 5), "int8", scale=0.01, zero=3), m.weight(6, 5, dtype="int8", scale=0.01)]
    inputs += [m.weight(6, 4, dtype="int16", scale=2e-5), m.weight(3, dtype="int32", most=10**6, scale=1e-8)]
    inputs.append(m.tensor((2, 24), "int16", 5e-4, is_variable=True))
    return m.op("SVDF", inputs, m.tensor((), "int8", 0.03, -5), "SVDF", rank=2, fused_activation_function=1)


@case
def loop(m):
    start, ends = [m.constant(0), m.input((2, 3))], [m.tensor((), "int32"), m.tensor((2, 3))]
    m.op("WHILE", start, ends, "While", cond_subgraph_index=1, body_subgraph_index=2)
    m.subgraph()
    count, _ = m.input((), "int32"), m.input((2, 3))
    m.give(m.op("LESS", [count, m.constant(3)], m.tensor((), "bool")))
    m.subgraph()
    count, x = m.input((), "int32"), m.input((2, 3))
    y = m.op("TANH", [layer(m, "FULLY_CONNECTED", x, (3, 3), "float32")])
    m.give([m.op("ADD", [count, m.constant(1)], m.tensor((), "int32"), "Add"), y])
    return ends


@variants(then={"choice": True}, otherwise={"choice": False}, case={"choice": 5})
def branch(m, choice):
    inputs = [m.input((1,), "bool" if isinstance(choice, bool) else "int32", choice), m.input((3,))]
    if isinstance(choice, bool):
        y = m.op("IF", inputs, None, "If", then_subgraph_index=1, else_subgraph_index=2)
    else:
        y = m.op("STABLEHLO_CASE", inputs, None, "StablehloCase", branch_subgraph_indices=[1, 2])
    for op in ("SIN", "EXP"):
        m.subgraph()
        m.give(m.op(op, [m.input((3,))]))
    return y


@case
def composite(m):
    y = m.op("STABLEHLO_COMPOSITE", [m.input((3,))], None, "StableHLOComposite", decomposition_subgraph_index=1)
    m.current.operators[0].builtin_options2.present.update({"name": "example.sine", "composite_attributes": [0]})
    m.subgraph()
    m.give(m.op("SIN", [m.input((3,))]))
    return y


@case
def variable(m):
    def handle():
        return m.op("VAR_HANDLE", [], m.tensor((), "resource"), "VarHandle", container="", shared_name="total")

    m.op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1)
    total = handle()
    y = m.op("ADD", [m.op("READ_VARIABLE", [total], m.tensor((3,))), m.input((3,))], m.tensor((3,)), "Add")
    m.op("ASSIGN_VARIABLE", [total, y], [])
    m.subgraph()
    m.op("ASSIGN_VARIABLE", [handle(), m.weight(3)], [])
    return y


@case
def table(m):
    def handle():
        types = {"key_dtype": type_number("int64"), "value_dtype": type_number("string")}
        return m.op("HASHTABLE", [], m.tensor((1,), "resource"), "Hashtable", table_id=4, **types)

    m.op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1)
    inputs = [handle(), m.input((3,), "int64", [9, 3, 5]), m.constant(["?"], "string")]
    words = m.op("HASHTABLE_FIND", inputs, m.tensor((), "string"))
    outputs = [m.op("EQUAL", [words, m.constant([word], "string")], m.tensor((), "bool")) for word in ("é", "?")]
    outputs.append(m.op("HASHTABLE_SIZE", inputs[:1], m.tensor((), "int64")))
    m.subgraph()
    m.op("HASHTABLE_IMPORT", [handle(), m.constant([5, 9], "int64"), m.constant(["five", "é"], "string")], [])
    return outputs


@variants(fast={}, regular={"use_regular_nms": True, "detections_per_class": 2})
def detections(m, **options):
    anchors = np.hstack([m.random.uniform(0.3, 0.7, (12, 2)), np.full((12, 2), 0.4)])
    inputs = [m.input((1, 12, 4)), m.input((1, 12, 4), value=m.random.random(48)), m.constant(anchors, "float32")]
    options |= {"max_detections": 4, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.2}
    options |= {"nms_iou_threshold": 0.4, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [m.tensor() for _ in range(4)]
    return m.op("TFLite_Detection_PostProcess", inputs, outputs, custom=bytes(flexbuffers.Dumps(options)))

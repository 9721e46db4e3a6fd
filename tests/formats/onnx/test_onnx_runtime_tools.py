"""What ONNX Runtime's optimiser, quantisers and model builder write, with ONNX Runtime as the judge."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import unfreeze as uf
from tests.support.onnx_layers import MICROSOFT, assert_agrees, check_layer, judged, levels, model_of, normal

f32, i32, i64, u8, i8 = np.float32, np.int32, np.int64, np.uint8, np.int8
IMAGE, BYTES, ONE, OUT = normal(2, 3, 6, 5), levels(u8, 2, 3, 6, 5), (f32(0.0213), u8(120)), (f32(0.0371), u8(99))
TOKENS, IDS = normal(2, 3, 32), i32([[4, 0, 2], [1, 1, 3]])


def small(*shape):
    return levels(i8, *shape, low=-60, high=60)  # larger weights saturate ONNX Runtime's products on AVX2


def scales(*shape):
    return np.abs(normal(*shape)) / 100 + f32(0.002)


def case(op, *inputs, opset=MICROSOFT, **settings):
    return pytest.param(op, opset, inputs, settings, id=op)


def lstm(sides, lengths, direction, *scale_shape):
    states = normal(sides, 3, 4) / 2, normal(sides, 3, 4), normal(sides, 12)
    settings = [part for _ in "WR" for part in (scales(sides, *scale_shape), np.zeros((sides, *scale_shape), i8))]
    operands = normal(4, 3, 5), small(sides, 5, 16), small(sides, 4, 16), normal(sides, 32), lengths, *states
    return case("DynamicQuantizeLSTM", *operands, *settings, outputs="y,h,c", hidden_size=4, direction=direction)


def grouped(new, length, past, *rest, outputs="y,keys,values", **settings):
    operands = *(normal(1, new, width) for width in (64, 32, 32)), *past, i32([length - 1]), i32(length), *rest
    return case("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=outputs, fed=5, **settings)


def quantized_experts(bits, blocks, zeros, **settings):
    first = levels(u8, 4, 64, 4 * bits), scales(4, 64, *blocks) * 4 / bits**2, normal(4, 64)
    second = levels(u8, 4, 32, 4 * bits), scales(4, 32, *blocks), normal(4, 32)
    settings |= {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
    return case("QMoE", TOKENS, normal(6, 4), *first, *second, None, None, None, *zeros, k=2, **settings)


EXPERTS = normal(6, 4), normal(4, 8, 32) / 5, normal(4, 8), normal(4, 32, 8), normal(4, 32)
CACHES, NONE = normal(2, 2, 2, 6, 16), [None] * 5
CASES = [
    case("Affine", IMAGE, opset=8, alpha=2.0, beta=-1.0),
    case("Scale", IMAGE, opset=8, scale=3.0),
    case("ImageScaler", IMAGE, opset=8, scale=0.5, bias=[1.0, 2.0, 3.0]),
    case("ScaledTanh", IMAGE, opset=8, alpha=2.0, beta=0.3),
    case("ParametricSoftplus", IMAGE, opset=8, alpha=2.0, beta=0.3),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 1]),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 0], scale=[3, 2]),
    case("DynamicSlice", IMAGE, i64([1]), i64([-1]), i64([2]), opset=8),
    case(
        "FusedConv",
        IMAGE,
        normal(4, 3, 3, 3),
        normal(4),
        normal(2, 4, 4, 3),
        activation="Clip",
        activation_params=[0.0, 6.0],
    ),
    case("FusedConv", IMAGE, normal(4, 3, 3, 3), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    case("FusedGemm", normal(2, 3), normal(4, 3), normal(4), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("TransposeMatMul", normal(3, 2), normal(3, 4), transA=1),
    case("NhwcMaxPool", BYTES, kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    case("ConvTransposeWithDynamicPads", IMAGE, normal(3, 2, 3, 3), i64([1, 0, 0, 1])),
    case("Trilu", IMAGE, upper=0),
    case("Range", i32(1), i32(4)),
    case("Unique", f32([2, 1, 2, 3]), outputs="y,places,counts"),
    case("ExpandDims", IMAGE, i32(-2)),
    case("Inverse", f32([[2, 1], [0, 3]])),
    case("CDist", normal(2, 3), normal(4, 3), metric="euclidean"),
    case("UnfoldTensor", IMAGE, dim=2, size=3, step=2),
    case("CropAndResize", IMAGE, f32([[0.1, 0.2, 0.9, 0.7]]), i32([1]), i32([2, 3])),
    case("GatedAdd", TOKENS, TOKENS * 2, normal(2, 3, 1)),
    case("ScaledSiLU", TOKENS, alpha=0.5),
    case("GatedRMSNorm", TOKENS, normal(8), normal(2, 3, 32)),
    case("CausalConvWithState", TOKENS, normal(3, 1, 4), normal(3), normal(2, 3, 3), activation="silu", outputs="y,s"),
    case("CausalConvWithState", TOKENS, normal(32, 1, 3), channels_last=1, dilation=2, outputs="y,s"),
    case("QLinearSigmoid", BYTES, *ONE, *OUT),
    case("QLinearLeakyRelu", BYTES, *ONE, *OUT, alpha=0.3),
    case("QLinearAveragePool", BYTES, *ONE, *OUT, kernel_shape=[2, 2], channels_last=1),
    case("QLinearConcat", *OUT, BYTES, *ONE, BYTES, *OUT, axis=1),
    case("QLinearWhere", IMAGE > 0, BYTES, *ONE, BYTES, *OUT, *OUT),
    case(
        "QLinearConv",
        BYTES,
        *ONE,
        small(4, 5, 2, 2),
        scales(4),
        i8([0] * 4),
        *OUT,
        i32([9, -500, 0, 70]),
        channels_last=1,
    ),
    case(
        "QGemm", levels(u8, 2, 3), *ONE, small(4, 3), scales(4), i8([0] * 4), i32([9, -500, 0, 70]), transB=1, alpha=0.5
    ),
    case("QGemm", levels(u8, 3, 2), *ONE, small(3, 4), f32(0.01), i8(0), None, *OUT, transA=1),
    case("MatMulInteger16", levels(np.int16, 2, 3), levels(np.int16, 3, 2)),
    case(
        "QAttention",
        levels(u8, 2, 3, 8),
        small(8, 24),
        normal(24),
        ONE[0],
        scales(24),
        i32([2, 3]),
        ONE[1],
        i8([0] * 24),
        num_heads=2,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        IDS % 2,
        *levels(u8, 3, 5, 8),
        *levels(u8, 2, 8),
        None,
        *scales(5),
        *levels(u8, 5),
        outputs="y,n",
    ),
    lstm(1, None, "forward"),
    lstm(2, None, "bidirectional", 16),
    lstm(1, i32([4, 2, 3]), "reverse"),
    case("GatherBlockQuantized", np.full((5, 16), 0xA3, u8), IDS, np.full((5, 2), 0.5, f32), block_size=16, fed=0),
    case("GatherBlockQuantized", np.full((5, 32), 3, ml_dtypes.uint4), -IDS, scales(5, 2), block_size=16, fed=0),
    case("GatherBlockQuantized", levels(u8, 5, 24), IDS, scales(5, 3), levels(u8, 5, 2), block_size=16, fed=0),
    case(
        "GatherBlockQuantized",
        (small(32, 4) % 8).astype(ml_dtypes.int4),
        IDS * 7,
        scales(2, 4),
        block_size=16,
        quantize_axis=0,
        fed=0,
    ),
    *(
        case("MatMulBnb4", TOKENS, levels(u8, 48), scales(6) * 50, K=32, N=3, block_size=16, quant_type=kind)
        for kind in (0, 1)
    ),
    *(case("MoE", TOKENS, *EXPERTS, k=2, activation_type=name) for name in ("relu", "gelu", "silu")),
    case(
        "MoE",
        TOKENS,
        *EXPERTS[:3],
        normal(4, 32, 4),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
        swiglu_limit=1.0,
        activation_alpha=1.7,
        activation_beta=1.0,
        normalize_routing_weights=1,
    ),
    quantized_experts(4, (), ()),
    quantized_experts(8, (), (), normalize_routing_weights=1),
    quantized_experts(4, (2,), (levels(u8, 4, 64, 1), levels(u8, 4, 32, 1)), block_size=16),
    case(
        "LinearAttention",
        TOKENS,
        *normal(2, 2, 3, 16) / 4,
        normal(2, 2, 8, 8),
        -scales(2, 3, 2) * 30,
        scales(2, 3, 2) * 30,
        q_num_heads=4,
        kv_num_heads=2,
        outputs="y,s",
    ),
    case(
        "LinearAttention",
        *normal(2, 2, 3, 16),
        TOKENS,
        None,
        -scales(2, 3, 32) * 30,
        q_num_heads=2,
        kv_num_heads=4,
        update_rule="gated",
        outputs="y,s",
    ),
    case("LinearAttentionGate", TOKENS, normal(32), normal(32), TOKENS, outputs="decay,beta"),
    case(
        "GatedDeltaNet",
        *normal(2, 2, 3, 2, 8),
        normal(2, 3, 4, 6),
        None,
        *normal(2, 2, 3, 4),
        normal(2, 4, 6, 8),
        *normal(2, 4),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
        outputs="y,s",
    ),
    case(
        "GatedDeltaNet",
        normal(6, 56),
        None,
        None,
        None,
        -scales(6, 4),
        scales(6, 4) * 30,
        normal(2, 4, 6, 8),
        qk_l2_norm=1,
        outputs="y,s",
    ),
    *(
        case(
            "MRotaryEmbedding",
            TOKENS,
            i64([IDS, IDS + 1, IDS * 2]),
            *normal(2, 9, 8),
            mrope_section=[4, 2, 2],
            mrope_layout=layout,
            num_heads=2,
        )
        for layout in (0, 1)
    ),
    grouped(1, 9, CACHES[:, :1], local_window_size=4, sliding_window_cache=1),
    grouped(5, 12, CACHES[:, :1], local_window_size=4, sliding_window_cache=1),
    grouped(2, 8, CACHES[:, :1], qk_output=2, outputs="y,k,v,scores"),
    grouped(
        1,
        7,
        small(2, 1, 2, 6, 16),
        *NONE,
        f32([0.03]),
        f32([0.02]),
        k_quant_type="PER_TENSOR",
        v_quant_type="PER_TENSOR",
        kv_cache_bit_width=8,
    ),
    grouped(
        1,
        7,
        levels(u8, 2, 1, 2, 6, 8),
        *NONE,
        *scales(2, 1, 2, 1, 16) * 30,
        k_quant_type="PER_CHANNEL",
        v_quant_type="PER_CHANNEL",
        kv_cache_bit_width=4,
    ),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "settings"), CASES)
def test_op(op, opset, inputs, settings):
    check_layer(op, opset, *inputs, **settings)


def test_quantized_softmax_is_within_a_level():
    """ONNX Runtime reads its exponentials from a table."""
    node = helper.make_node("QLinearSoftmax", list("xabcd"), ["y"], domain=MICROSOFT, opset=13, axis=1)
    model = model_of([node], {"x": BYTES}, dict(zip("abcd", (*ONE, f32(1 / 256), u8(0)), strict=True)), ["y"])
    got = uf.onnx.from_model(model).run({"x": BYTES})["y"]
    np.testing.assert_allclose(i32(got), judged(model, {"x": BYTES})["y"], atol=1)


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("width", [16, 20])
def test_optimised_network(level, width, tmp_path):
    nodes = onnx.parser.parse_graph(
        """net () => () {
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        b = Relu(a)
        c = Conv<group = WIDTH, pads = [1, 1, 1, 1]>(b, depthwise)
        d = Add(b, c)
        e = GlobalAveragePool(d)
        f = Conv(e, gate)
        g = Mul(d, f)
        h = MaxPool<kernel_shape = [2, 2]>(g)
        i = Resize(h, "", zoom)
        y = Conv(i, gate)
    }""".replace("WIDTH", str(width))
    ).node
    stored = {"first": normal(width, 3, 3, 3) / 5, "depthwise": normal(width, 1, 3, 3) / 3, "zoom": f32([1, 1, 2, 2])}
    model = model_of(nodes, {"x": IMAGE}, stored | {"gate": normal(width, width, 1, 1) / 4}, ["y"], 17)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = uf.load(tmp_path / "optimised.onnx")
    assert all("UNFREEZE_CHANNEL_BLOCK" in str(warning.message) for warning in caught)
    assert_agrees(graph, model, {"x": IMAGE})


def test_beams_read_each_past_token_from_the_row_that_cached_it():
    """ONNX Runtime runs the op only with shared buffers, so it judges plain attention on rearranged caches."""
    parts, beams = normal(3, 2, 1, 32), i32([[[0, 1, 0, 0, 0, 0], [1, 0, 1, 1, 1, 1]]])
    stored = dict(zip("qkvabnwi", (*parts, *CACHES, i32([3]), i32([2]), beams), strict=True))
    settings = {"domain": MICROSOFT, "num_heads": 2}
    node = helper.make_node("DecoderMaskedMultiHeadAttention", [*"qkv", "", "", *"abnwi"], ["y"], **settings)
    got = uf.onnx.from_model(model_of([node], {}, stored, ["y"])).run()["y"]
    past = np.take_along_axis(CACHES[:, :, :, :3], beams[:, :, None, :3, None], 1)
    node = helper.make_node("MultiHeadAttention", [*"qkv", "", "", "", *"ab"], ["y", "c", "d"], **settings)
    model = model_of([node], {}, dict(zip("qkvab", (*parts, *past), strict=True)), "ycd")
    np.testing.assert_allclose(got, judged(model, {})["y"], atol=1e-5)


def test_attention_gives_its_scores():
    node = helper.make_node("MultiHeadAttention", list("qkv"), ["y", "", "", "scores"], domain=MICROSOFT, num_heads=2)
    model = model_of([node], {"q": TOKENS}, {"k": normal(2, 4, 32), "v": normal(2, 4, 32)}, ["y", "scores"])
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_agrees(uf.onnx.from_model(model), model, {"q": TOKENS})


def test_sparse_attention_is_attention_under_a_mask_of_blocks():
    parts, caches = dict(zip("qkv", normal(3, 1, 48, 16), strict=True)), np.zeros((1, 2, 48, 8), f32)
    stored = {"c": caches, "r": i32([[0, 1, 2, 4]]), "i": i32([[0, 1, 0, 2]]), "t": i32(48), "n": i32([48])}
    settings = {"domain": MICROSOFT, "num_heads": 2}
    node = helper.make_node(
        "SparseAttention", list("qkvccritn"), ["y"], kv_num_heads=2, sparse_block_size=16, **settings
    )
    graph = uf.onnx.from_model(model_of([node], parts, stored, ["y"]))
    mask = np.tril(np.kron([[1, 0, 0], [0, 1, 0], [1, 0, 1]], np.ones((16, 16))))
    node = helper.make_node("MultiHeadAttention", [*"qkv", "", "m"], ["y"], **settings)
    assert_agrees(graph, model_of([node], parts, {"m": i32([mask])}, ["y"]), parts)

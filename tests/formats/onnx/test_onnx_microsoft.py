"""The fused ops of ONNX Runtime, which is also their judge."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.onnx_layers import MICROSOFT, check_layer, levels, normal, weight_names

i32, i64 = np.int32, np.int64
X = normal(2, 3, 32)
MASKS = {
    "none": None,
    "ends": i32([2, 3]),
    "ends and starts": i32([3, 2, 1, 0]),
    "keys": i32([[1, 0, 1], [1, 1, 0]]),
    "pairs": i32([np.tri(3), np.eye(3)]),
}


def check(op, *inputs, **settings):
    return check_layer(op, MICROSOFT, *inputs, **settings)


def test_activations():
    check("Gelu", X)
    check("QuickGelu", X)
    check("BiasGelu", X, normal(32))
    check("FastGelu", X, normal(32))


def test_fused_matmul():
    check("FusedMatMul", normal(2, 4, 3), normal(5, 4), transA=1, transB=1, alpha=0.5)
    check("FusedMatMul", normal(3, 2, 6, 4), normal(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1)


def test_normalizations():
    vectors = normal(3, 32)
    graph, _ = check("SkipLayerNormalization", X, normal(2, 3, 32), *vectors, outputs="y,,,sum", fed=2)
    assert weight_names(graph) == {"x2", "x3", "x4"}
    check("SkipSimplifiedLayerNormalization", X, normal(2, 3, 32), *vectors[:2], outputs="y,,,sum", epsilon=0.1)
    check_layer("SimplifiedLayerNormalization", 17, X, vectors[0], outputs="y,inverse", epsilon=0.1)


def test_embeddings():
    ids, tables = i32([[4, 0, 2], [1, 1, 3]]), (normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8))
    graph, _ = check(
        "EmbedLayerNormalization", ids, ids % 2, *tables, i32([[1, 1, 0], [1, 0, 0]]), outputs="y,lengths,sum"
    )
    assert weight_names(graph) == {"x2", "x3", "x4", "x5", "x6"}
    check(
        "EmbedLayerNormalization",
        ids,
        None,
        *tables[:2],
        None,
        *tables[3:],
        None,
        i32([[3, 1, 0]]),
        outputs="y,lengths",
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, positions = normal(2, 9, 4), i64([[1, 2, 3], [8, 0, 4]])
    check("RotaryEmbedding", X, i64([2]), *tables, interleaved=interleaved)
    check("RotaryEmbedding", normal(2, 2, 3, 8), positions, *tables, interleaved=interleaved)
    check("RotaryEmbedding", X, positions, *tables, interleaved=interleaved, num_heads=2, rotary_embedding_dim=8)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(mask, causal):
    if (mask, causal) == ("ends and starts", 1):
        mask = "ends"  # a query that sees only padding has no defined result
    settings = {"num_heads": 2, "unidirectional": causal}
    weights = normal(32, 20) / 4, normal(20)
    graph, _ = check(
        "Attention", X, *weights, MASKS[mask], None, normal(1, 2, 3, 3), qkv_hidden_sizes=[8, 8, 4], **settings
    )
    assert weight_names(graph) >= {"x1", "x2"}
    if mask != "ends and starts":
        check(
            "MultiHeadAttention", X, normal(2, 3, 32), normal(2, 3, 8), normal(72), MASKS[mask], scale=0.1, **settings
        )


@pytest.mark.parametrize("new", [1, 3])
def test_attention_with_a_cache(new):
    x, past, settings = X[:, :new], normal(2, 2, 2, 4, 16), {"num_heads": 2, "unidirectional": 1}
    check("Attention", x, normal(32, 96) / 4, normal(96), None, past, outputs="y,present", **settings)
    check("MultiHeadAttention", x, x * 2, x + 1, None, None, None, *past, outputs="y,keys,values", **settings)
    check("MultiHeadAttention", x, *past, num_heads=2)
    check("MultiHeadAttention", x, *past, normal(96), num_heads=2)
    check("MultiHeadAttention", x, normal(2, 4, 32), normal(2, 4, 32), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
        {"softcap": 1.5, "smooth_softmax": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("new", "kept", "lengths"), [(3, 0, [3, 3]), (1, 4, [5, 3]), (2, 4, [6]), (1, 8, [4, 2])])
def test_group_query_attention(new, kept, lengths, settings):
    batch, settings = len(lengths), {"num_heads": 4, "kv_num_heads": 2, "outputs": "y,keys,values", **settings}
    parts, past = [normal(batch, new, width) for width in (64, 32, 32)], normal(2, batch, 2, kept, 16)
    rest = *past, i32(lengths) - 1, i32(max(lengths)), *(normal(2, 9, 8) if "do_rotary" in settings else (None, None))
    check("GroupQueryAttention", *parts, *rest, fed=7, **settings)
    check("GroupQueryAttention", np.concatenate(parts, 2), None, None, *rest, None, None, normal(4), **settings)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)])
def test_matmul_n_bits(bits, zeros):
    zeros = {None: None, "packed": levels(np.uint8, 5, -(-3 * bits // 8)), "float": normal(5, 3)}[zeros]
    operands = normal(2, 3, 40), levels(np.uint8, 5, 3, 2 * bits), normal(5, 3) / 2**bits, zeros, None, normal(5)
    graph, feeds = check("MatMulNBits", *operands, K=40, N=5, bits=bits, block_size=16)
    before = graph.run(feeds)["y"]
    assert weight_names(graph) == {"x5"}
    (weight,) = graph.dequantize()
    assert weight_names(graph) == {"x5", weight.name}
    np.testing.assert_allclose(graph.run(feeds)["y"], before, atol=1e-5)


def test_what_is_not_supported_is_refused():
    with pytest.raises(uf.UnsupportedOpError, match="do_rotary"):
        check("Attention", X, normal(32, 96), normal(96), num_heads=1, do_rotary=1)

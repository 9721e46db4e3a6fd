"""Narrow weights and activations: right, never widened as a whole, and on the kernels that are meant for them."""

import ml_dtypes
import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential import narrow_layers
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime, write_onnx
from unfreeze import ops
from unfreeze.core.program import Program
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.cpu import pipeline
from unfreeze.engine.cpu.codegen import target
from unfreeze.ops.quantized.quantization import dequantize, quantize, unpack_fields

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


@pytest.mark.parametrize("seed", range(72))
def test_a_random_narrow_layer_is_right_under_guard_pages(seed):
    narrow_layers.compare(seed)


def whole(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def four_bits(graph):
    levels = unpack_fields(graph.constant("w", whole("uint8", 512, 128)), 4, 512, 256)
    return dequantize(levels, normal(512, 8), np.uint8(8), dtype="float32", block_size=32)


WEIGHTS = {
    "4 bits": four_bits,
    "int8": lambda graph: dequantize(
        graph.constant("w", whole("int8", 512, 256)), normal(512), dtype="float32", axis=0
    ),
    "float16": lambda graph: ops.cast(graph.constant("w", normal(512, 256, dtype=HALVES[0])), "float32"),
    "bfloat16": lambda graph: ops.cast(graph.constant("w", normal(512, 256, dtype=HALVES[1])), "float32"),
}


def arrays_of(program, shapes):
    references = References(program)
    blueprint = pipeline.make_blueprint(program, shapes, references, ())
    return [references.find(name) for name in blueprint.array_words.values()], blueprint


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", WEIGHTS)
def test_no_float_copy_is_made_for_a_product_its_gradient_or_a_look_up(name, rows):
    graph = uf.Graph()
    x, ids = graph.placeholder("x", "float32", (None, 256)), graph.placeholder("ids", "int64", (None,))
    weight = WEIGHTS[name](graph)
    y = ops.tanh(x @ ops.transpose(weight))
    outputs = [y, uf.grad(ops.sum(y * y), [x])[0], ops.take(weight, ids, 0)]
    arrays, blueprint = arrays_of(Program([x, ids], outputs), [(rows, 256), (3,)])
    assert max(array.nbytes for array in arrays) <= graph["w"].value.nbytes
    assert {step.kind for step in blueprint.kernels.values()} == {"product", "loops", "index check"}
    summary = graph.explain({"x": normal(rows, 256), "ids": [1, 2, 3]}, outputs)
    assert summary.fallbacks == ()
    assert summary.arena_bytes < 2**20 + 3 * y.dtype.itemsize * rows * 512  # each thread's panels, and the activations


def test_packed_fields_are_read_where_they_are_stored():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, 256))
    program = Program([x], [x @ ops.transpose(four_bits(graph))])
    for rows in (1, 40):
        (fields,) = [array for array in arrays_of(program, [(rows, 256)])[0] if array.dtype == np.uint8]
        assert np.shares_memory(fields, graph["w"].value)


def test_the_plans_for_few_and_for_many_rows_share_their_panels():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, 256))
    program = Program([x], [x @ ops.transpose(WEIGHTS["int8"](graph))])
    few, many = (max(arrays_of(program, [(rows, 256)])[0], key=np.size) for rows in (1, 40))
    assert few is many


def test_arithmetic_on_a_narrow_weight_alone_is_still_done_once():
    graph = uf.Graph()
    x, weight = graph.placeholder("x", "float32", (3, 512)), WEIGHTS["int8"](graph)
    y = x @ ops.tanh(weight / 300)
    assert graph.explain({"x": normal(3, 512)}, y).kernels == 1
    assert_matches(*(graph.run({"x": normal(3, 512)}, y, engine)[y.name] for engine in ("compiled", "reference")))


SPELLINGS = {
    "QDQ": "a = DequantizeLinear(x, s, z)\nb = DequantizeLinear(w, s, v)\n"
    "c = MatMul(a, b)\ny = QuantizeLinear(c, t, z)",
    "QLinearMatMul": "y = QLinearMatMul(x, s, z, w, s, v, t, z)",
    "MatMulInteger": "c = MatMulInteger(x, w, z, v)\nd = Cast<to=1>(c)\ne = Mul(d, s)\ny = QuantizeLinear(e, u, z)",
    "dynamic": "a = DequantizeLinear(x, s, z)\nq, r, p = DynamicQuantizeLinear(a)\nc = MatMulInteger(q, w, p, v)\n"
    "d = Cast<to=1>(c)\ne = Mul(d, r)\ny = QuantizeLinear(e, u, z)",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_multiplies_integers(name, tmp_path, monkeypatch, capsys):
    numbers = {"s": np.float32(0.02), "t": np.float32(0.4), "u": np.float32(20), "z": np.uint8(120), "v": np.uint8(131)}
    text = f"g (uint8[9, 300] x) => (uint8[9, 40] y) {{ {SPELLINGS[name]} }}"
    path = write_onnx(
        tmp_path / "m.onnx", text, w=whole("uint8", 300, 40), **{k: np.array(v) for k, v in numbers.items()}
    )
    feeds = {"x": whole("uint8", 9, 300)}
    monkeypatch.setenv("UNFREEZE_PRINT_PASSES", "fuse")
    got, (want,) = uf.load(path).run(feeds, engine="compiled")["y"], run_in_onnxruntime(path, feeds)
    assert np.abs(got.astype(int) - want).max() <= 1
    assert np.mean(got != want) < 0.01
    (product,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("product")]
    assert "int16[9, 300]" in product.partition("writes")[0]
    assert "uint8[9, 40]" in product.partition("writes")[2]


@pytest.mark.parametrize(("window", "other_scale"), [(1, False), (3, False), (3, True)])
def test_a_padded_layer_in_tensorflow_lites_layout_multiplies_integers(window, other_scale, monkeypatch, capsys):
    graph, scale, zero = uf.Graph(), np.float32(0.02), np.int8(-13)
    x, weight, scales = whole("int8", 2, 6, 7, 16), whole("int8", 24, window, window, 16), np.abs(normal(24))
    widths, step = [(0, 0), (1, 2), (0, 1), (0, 0)], 2 * scale if other_scale else scale
    padded = ops.pad(dequantize(graph.placeholder("x", "int8", x.shape), scale, zero, dtype="float32"), widths)
    image = dequantize(quantize(padded, step, zero, dtype="int8")[0], step, zero, dtype="float32")
    filters = dequantize(graph.constant("w", weight), scales, dtype="float32", axis=0)
    y = ops.conv(*(ops.transpose(item, (0, 3, 1, 2)) for item in (image, filters)))
    monkeypatch.setenv("UNFREEZE_PRINT_PASSES", "fuse")
    got, lines = graph.run({"x": x}, y, "compiled")[y.name], capsys.readouterr().err.splitlines()

    exact = np.rint(np.pad((x.astype(np.float32) - zero) * scale, widths) / step).astype(float) * step
    factors = exact, weight * scales.astype(float).reshape(-1, 1, 1, 1)
    want = narrow_layers.correlated(*(item.transpose(0, 3, 1, 2) for item in factors), 1, 1, 0, 1)
    assert_matches(got, np.float32(want))
    (product,) = [line for line in lines if line.startswith("product")]
    assert "int32" in product.partition("writes")[2]
    assert any("to_level" in line for line in lines) == other_scale


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("byte_dot", [None, np.dtype("uint8")])
def test_a_dilated_layer_whose_pixels_are_one_word_each(byte_dot, channels, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: target.Target(32, 16, byte_dot=byte_dot))
    graph, x, weight = uf.Graph(), whole("uint8", 2, channels, 9, 9), whole("int8", 5, channels, 3, 3)
    operands = graph.placeholder("x", "uint8", (None, *x.shape[1:])), graph.constant("w", weight)
    y = ops.conv(*(dequantize(item, np.float32(1), dtype="float32") for item in operands), padding=1, dilations=2)
    want = narrow_layers.correlated(x.astype(float), weight.astype(float), 1, 1, 1, 2)
    assert np.array_equal(graph.run({"x": x}, y, "compiled")[y.name], want)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantising_rounds_ties_to_even_and_saturates(dtype):
    graph, x = uf.Graph(), np.float32([*np.arange(-300, 300) / 4, np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-40])
    levels = quantize(graph.placeholder("x", "float32", (None,)), np.float32(0.5), np.array(7, dtype), dtype=dtype)[0]
    want = np.nan_to_num(np.clip(np.rint(x / 0.5) + 7, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)
    assert_matches(graph.run({"x": x}, levels, "compiled")[levels.name], want)


@pytest.mark.parametrize("host", [target.host(), target.Target(16, 16)], ids=["this processor", "no instruction"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_and_every_tie_between_two_is_converted_exactly(dtype, host, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: host)
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        floats = np.concatenate([wide, ties, *(np.nextafter(ties, np.float32(way)) for way in (np.inf, -np.inf))])
        floats = np.append(floats, np.float32([65519.996, 65520, 3.4e38, -3.4e38, 1e-45]))
        wanted = wide, floats.astype(dtype)
    graph, feeds = uf.Graph(), {"a": halves, "b": floats}
    outputs = [ops.cast(graph.placeholder("a", dtype, (None,)), "float32")]
    outputs.append(ops.cast(graph.placeholder("b", "float32", (None,)), dtype))
    assert graph.explain(feeds, outputs).fallbacks == ()
    for got, want in zip(graph.run(feeds, outputs, "compiled").values(), wanted, strict=True):
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(want)
            assert np.array_equal(np.isnan(got), is_nan)
        assert got[~is_nan].tobytes() == want[~is_nan].tobytes()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_network_of_halves_needs_no_numpy(dtype):
    graph, feeds = uf.Graph(), {"x": normal(2, 8, 6, 6, dtype=dtype)}
    image = ops.conv(graph.placeholder("x", dtype, (None, 8, 6, 6)), normal(64, 8, 3, 3, dtype=dtype), padding=1)
    y = ops.softmax(ops.layer_norm(ops.mean(ops.gelu(image), (2, 3))) @ (normal(64, 99) / 8).astype(dtype))
    assert graph.explain(feeds, y).fallbacks == ()
    assert_matches(*(graph.run(feeds, y, engine)[y.name] for engine in ("compiled", "reference")))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 8, 5), (3, 0, 5), (3, 8, 0), (2, 40_000, 3)])
def test_empty_products_and_sums_too_long_for_int32(rows, depth, columns):
    graph, feeds = uf.Graph(), {"x": np.full((rows, depth), 255, np.uint8)}
    x = dequantize(graph.placeholder("x", "uint8", (None, depth)), np.float32(1 / 16), dtype="float32")
    weight = graph.constant("w", np.full((depth, columns), 255, np.uint8))
    y = x @ dequantize(weight, np.full(columns, 1 / 16, np.float32), dtype="float32")
    got = graph.run(feeds, [y, quantize(y, np.float32(1e5), dtype="uint8")[0]], "compiled")
    assert_matches(got[y.name], np.full((rows, columns), depth * 255**2 / 256, np.float32), 1e-4)

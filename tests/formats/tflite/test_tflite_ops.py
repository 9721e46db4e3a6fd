"""Each op and option against what LiteRT gave, and MediaPipe's ops against sums worked out here."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import unfreeze as uf
from tests.formats.tflite import cases
from tests.formats.tflite.lite_files import Model
from unfreeze.formats.tensorflow import schemas
from unfreeze.formats.tflite.container import SCHEMA
from unfreeze.formats.tflite.source import RULES

with np.load(cases.RECORDED) as archive:
    RECORDED = dict(archive)


def called(graph, arrays, times=1, **options):
    feeds, state = dict(zip(graph.inputs, arrays, strict=True)), {}
    names = [item.name for item in graph.outputs]
    for _ in range(times):
        results = graph.run(feeds | state, [*names, *graph.states.values()], **options)
        state = {name: results[following] for name, following in graph.states.items()}
    return [results[name] for name in names]


def run(model, folder):
    return called(uf.load(model.save(folder / "m.tflite")), model.feeds)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_file_gives_what_litert_gave_and_is_saved_as_it_was(name, tmp_path):
    model = cases.build(name)
    graph = uf.load(model.save(tmp_path / "m.tflite"))
    outputs = zip(model.current.outputs, called(graph, model.feeds, cases.CALLS), strict=True)
    for place, (index, got) in enumerate(outputs):
        wanted = RECORDED[f"{name}/{place}"]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if model.current.tensors[index].quantization is not None:
            # LiteRT rounds in fixed point, and looks the softmax of int16 up in a table.
            assert np.abs(got.astype(int) - wanted).max() <= (8 if name == "classifier-int16" else 1)
        elif name in ("classifier-hybrid", "blockwise"):  # LiteRT also rounds the inputs of such layers to 8 bits
            np.testing.assert_allclose(got, wanted, atol=0.02 * np.abs(wanted).max())
        else:
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)
    graph.save(tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == model.content()


def test_every_rule_has_a_case():
    used = set()
    for model in map(cases.build, cases.CASES):
        names = model.root.operator_codes
        used |= {code.custom_code or SCHEMA.choices["BuiltinOperator"][code.builtin_code] for code in names}
    here = {"Flex", "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D", "REDUCE_WINDOW"}
    assert set(RULES) - used == {*here, "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}


def test_random_ops_have_their_distributions(tmp_path):
    m = Model()
    draws = [
        m.op(op, [m.constant([4000])], None, "Random", seed=1) for op in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
    ]
    logits = m.input((1, 2), value=np.log([1, 3]))
    draws.append(m.op("MULTINOMIAL", [logits, m.constant(4000)], m.tensor((), "int64"), "Random"))
    moments = [(item.mean(), item.std()) for item in run(m.give(draws), tmp_path)]
    np.testing.assert_allclose(moments, [(0.5, 12**-0.5), (0, 1), (0.75, 0.433)], atol=0.05)


def test_the_older_reduce_window_takes_its_geometry_as_inputs(tmp_path):
    m = Model()
    inputs = [m.input((6,), value=[1, 5, 2, 0, 3, 9]), m.constant(2.5, "float32")]
    inputs += [m.constant([size], "int64") for size in (2, 2, 2)]
    m.give(m.op("REDUCE_WINDOW", inputs, None, "ReduceWindow", reduce_function=4))
    assert run(m, tmp_path)[0].tolist() == [2.5, 3]


def test_a_flex_op_is_tensorflows(tmp_path):
    m, node = Model(), schemas.Node(op="LeakyRelu", input=["x"], attr={"alpha": {"f": 0.25}})
    options = flexbuffers.Builder()
    with options.Vector():
        options.String("LeakyRelu")
        options.Blob(node.SerializeToString())
    content = bytearray(options.Finish())
    content[-4] = flexbuffers.Type.STRING << 2  # which is what converters call it
    m.give(m.op("FlexLeakyRelu", [m.input((2,), value=[-8, 3])], custom=bytes(content)))
    assert run(m, tmp_path)[0].tolist() == [-2, 3]


@pytest.mark.parametrize("padding", [1, 2])
def test_mediapipes_transposed_convolution(padding, tmp_path):
    m = Model()
    inputs = [m.input(shape) for shape in [(2, 4, 2, 4), (5, 4, 2, 4), (5,)]]
    m.give(m.op("Convolution2DTransposeBias", inputs, custom=struct.pack("<3i", padding, 2, 2)))
    x, weight, bias = m.feeds
    wanted = np.zeros((2, 10, 4, 5)) + bias
    for row, column in np.ndindex(4, 2):
        wanted[:, 2 * row :, 2 * column :][:, :4, :2] += np.einsum("bc,oijc->bijo", x[:, row, column], weight)
    np.testing.assert_allclose(run(m, tmp_path)[0], wanted[:, 1:-1] if padding == 1 else wanted, atol=1e-5)


def test_mediapipes_unpooling_puts_the_maxima_back(tmp_path):
    m, options = Model(), struct.pack("<10i", 1, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    x = m.input((1, 2, 4, 1), value=[[1, 7, 2, 0], [3, 4, 9, 5]])
    pooled = m.op("MaxPoolingWithArgmax2D", [x], [m.tensor(), m.tensor()], custom=options)
    largest, places, spread = run(m.give([*pooled, m.op("MaxUnpooling2D", pooled, custom=options)]), tmp_path)
    assert largest.ravel().tolist() == [7, 9]
    np.testing.assert_allclose(places.ravel(), [1.1, 2.1])
    assert spread[0, :, :, 0].tolist() == [[0, 7, 0, 0], [0, 0, 9, 0]]

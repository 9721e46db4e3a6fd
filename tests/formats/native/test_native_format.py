import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy

import unfreeze as uf
from tests import ROOT
from tests.ops.samples import SAMPLES
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime
from tests.support.sample_graphs import build
from tests.support.small_models import tokens, transformer
from tests.train.test_training import batch, regression
from unfreeze import ops
from unfreeze.core import dtypes, registry, sizes
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ufz"


def again(graph, path, outputs=None):
    graph.save(path, outputs)
    return uf.load(path)


def outline(graph):
    variables = [(item.name, item.kind, item.dtype, item.shape) for item in graph.variables]
    nodes = [(node.op, node.name, [item.name for item in (*node.inputs, *node.outputs)]) for node in graph.nodes]
    return variables, nodes, [item.name for item in graph.outputs]


def repack(path, name=None, change=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in sorted(archive.namelist())}
    if name:
        document = json.loads(members[name])
        change(document)
        members[name] = json.dumps(document)
    path.unlink()
    with zipfile.ZipFile(path, "w", compression) as archive:
        for member, content in members.items():
            archive.writestr(member, content)


@pytest.mark.parametrize("part", range(8))
def test_every_sample_survives(part, path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    for sample in SAMPLES[part::8]:
        graph, feeds, outputs = build(sample, "symbolic")
        loaded = again(graph, path)
        assert outline(loaded) == outline(graph), sample.name
        calls = [[repr((node.operands, node.attributes)) for node in it._data.nodes] for it in (graph, loaded)]
        if calls[0] != calls[1] or graph._data.literals:  # otherwise it is the very same computation
            results = loaded.run(feeds, [output.name for output in outputs], "reference")
            for output, expected in zip(outputs, sample.expected, strict=True):
                assert_matches(results[output.name], expected, sample.tolerance)


def test_every_field_of_a_graph_is_saved_or_known_to_be_transient():
    saved = "variables nodes outputs derivations cut_loose eager literals baked relies_on_ranks origin training"
    transient = "serial revision rewirings scope reserved_names _readers _node_name _counter"
    assert set(vars(GraphData())) == {
        *saved.split(),
        "metadata",
        "momenta",
        "states",
        "run_counter",
        "runs",
        "unseeded",
        *transient.split(),
    }


def test_every_dtype_keeps_its_bits(path):
    names = "bool int8 uint16 int64 uint64 float16 bfloat16 float64 complex64 complex128 float8_e5m2fnuz int4"
    graph = uf.Graph()
    for name in names.split():
        for shape in [(), (3,), (0, 2), (4, 16)]:
            graph.constant(f"{name}{shape}", abs(normal(*shape) * 3).clip(0, 7).astype(dtypes.as_dtype(name)))
    graph.constant("__metadata__", [np.nan, -0.0])
    text = graph.constant("text", np.array([["é\0", b"\xff"], ["", "\ud800"]], object))
    loaded = again(graph, path)
    assert outline(loaded) == outline(graph)
    assert loaded["text"].value.tolist() == text.value.tolist()
    for variable in graph.variables[:-1]:
        assert loaded[variable.name].value.tobytes() == variable.value.tobytes()


def test_sizes_keep_their_relations(path):
    graph, nameless = uf.Graph(), sizes.symbol()
    shape = (nameless, sizes.symbol(), nameless, sizes.maximum(sizes.symbol("a b") // 2, 3) * 2 + 1)
    graph._data.add_placeholder("x", TensorType(dtypes.FLOAT32, shape))
    graph.placeholder("open", "int8")
    loaded = again(graph, path)
    first, second, third, formula = loaded["x"]._type.sizes
    assert (first == third, first == second, first == nameless, formula) == (True, False, False, shape[3])
    assert loaded["open"].shape is None


def test_weights_are_aligned_mapped_and_readable_as_safetensors(path):
    graph = uf.Graph()
    graph.constant("odd", np.int8([1, 2, 3]))
    graph.parameter("w", normal(64, 64))
    loaded = again(graph, path)
    array = loaded["w"]._array
    assert array.ctypes.data % 64 == 0
    assert not array.flags.owndata
    with zipfile.ZipFile(path) as archive:
        stored = safetensors.numpy.load(archive.read("weights.safetensors"))
    assert (stored["odd"].tolist(), stored["w"].tolist()) == ([1, 2, 3], normal(64, 64).tolist())

    before = path.read_bytes()
    loaded["w"].value = np.ones((64, 64))
    assert path.read_bytes() == before
    older = uf.load(path)
    assert again(loaded, path)["w"].value.min() == 1
    assert_matches(older["w"].value, normal(64, 64))


@pytest.mark.parametrize("engine", ENGINES)
def test_training_resumes_bit_for_bit(engine, path):
    graph, loss = regression()
    noisy = loss + ops.sum(ops.dropout(graph["w"], 0.5))
    optimizer = uf.optim.AdamW(uf.schedules.Warmup(uf.schedules.Exponential(0.1, 0.5, by="epoch"), 3))
    trainer = uf.Trainer(noisy, optimizer, engine, groups={"b": uf.optim.SGD(0.1)}, accumulate=2, clip_norm=2)
    data = batch(0, size=10)
    trainer.fit(data, batch_size=4)
    loaded = again(graph, path)
    assert uf.Trainer.from_config(loaded, engine).fit(data, 2, batch_size=4) == trainer.fit(data, 2, batch_size=4)
    assert loaded["w"].value.tolist() == graph["w"].value.tolist()
    loaded.save(path)
    graph.save(path.with_name("unbroken.ufz"))
    assert path.read_bytes() == path.with_name("unbroken.ufz").read_bytes()


def test_outputs_choose_a_part(path):
    graph, loss = regression()
    uf.Trainer(loss, uf.optim.Adam())
    part = again(graph, path, (graph["x"] @ graph["w"]).rename("scores"))
    assert [item.name for item in part.variables] == ["x", "w", "scores"]
    with pytest.raises(uf.TrainingError, match="no training config"):
        uf.Trainer.from_config(part)


def test_gradients_of_loops_marks_and_examples_survive(path):
    graph = uf.Graph(eager=True)
    x = graph.placeholder("x", "float64", ("n",), example=[1.5, 2])
    scaled = x * np.array([1.0, 2.0])
    _, power = ops.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * scaled), (0, x))
    uf.grad(power, x).rename("slope")
    graph._data.baked.add(graph.constant("fixed", 1.0))
    loaded = again(graph, path)
    assert outline(loaded) == outline(graph)
    assert loaded["slope"].value.tolist() == [4 * 1.5**3, 32 * 2**3]
    assert len(loaded._data.literals) == len(graph._data.literals)
    with pytest.raises(uf.GraphError, match="cannot be changed"):
        loaded["fixed"].value = 2
    with pytest.raises(uf.GraphError, match="stale"):
        loaded.replace(scaled.name, "x")
    assert outline(pickle.loads(pickle.dumps(loaded))) == outline(graph)


def test_an_onnx_file_is_written_alike_after_a_stay_in_ufz(path, tmp_path):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    for edited in (False, True):
        if edited:
            graph.replace("gain", graph["gain"] * 2)
        graph.save(tmp_path / "direct.onnx")
        loaded = again(graph, path)
        loaded.save(tmp_path / "indirect.onnx")
        direct, indirect = onnx.load(tmp_path / "direct.onnx"), onnx.load(tmp_path / "indirect.onnx")
        assert indirect.opset_import == direct.opset_import
        assert [(n.op_type, n.name) for n in indirect.graph.node] == [(n.op_type, n.name) for n in direct.graph.node]
    expected = run_in_onnxruntime(tmp_path / "direct.onnx", tokens(2, 5))[0]
    assert_matches(loaded.run(tokens(2, 5), engine="compiled")["hidden"], expected, 1e-4)


def test_user_ops_are_stored_by_name(path):
    def define(body):
        def lifted(x, *, by=1.0):
            return body(x, by)

        return uf.op(lifted)

    graph = uf.Graph()
    define(lambda x, by: x + by)(graph.placeholder("x", "float32", ()), by=2).rename("y")
    assert again(graph, path).run({"x": 1})["y"] == 3
    del registry.USER_OPS["lifted"]
    with pytest.raises(uf.UnsupportedOpError, match=r"model\.ufz.*'lifted'.*before loading"):
        uf.load(path)
    other = define(lambda x, by: x > by)
    with pytest.raises(uf.ModelFileError, match="define the op as it was"):
        uf.load(path)
    other(graph["x"])
    before = path.read_bytes()
    with pytest.raises(uf.ModelFileError, match="two different ops named 'lifted'"):
        graph.save(path)
    assert path.read_bytes() == before


def test_what_an_op_gained_later_takes_its_default(path):
    graph = uf.Graph()
    ops.sum(graph.constant("c", [[1, 2]]), axis=1).rename("y")
    graph.save(path)
    repack(path, "graph.json", lambda document: document["nodes"][0]["attributes"].pop("keepdims"))
    assert uf.load(path).run()["y"].tolist() == [3]
    repack(path, compression=zipfile.ZIP_DEFLATED)
    assert uf.load(path.rename(path.with_suffix(".zip"))).run()["y"].tolist() == [3]


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("ufz.json", lambda it: it.update(version=2), "version 2 .* upgrade"),
        ("graph.json", lambda it: it["nodes"][0].update(op="teleport"), "'teleport'.* upgrade"),
        ("graph.json", lambda it: it["nodes"][0]["attributes"].update(fancy=1), "newer release.*fancy"),
        ("graph.json", lambda it: it["nodes"].reverse(), "not a valid graph"),
        ("graph.json", lambda it: it["arrays"][0].update(shape=[4]), "expected the tensor 'w'"),
        ("graph.json", lambda it: it["variables"][0].update(type={"os.system": {}}), "unknown kind of value"),
    ],
)
def test_content_that_does_not_fit_is_explained(member, change, message, path):
    regression()[0].save(path)
    repack(path, member, change)
    with pytest.raises(uf.ModelFileError, match=rf"model\.ufz.*{message}"):
        uf.load(path)


def test_damage_is_noticed(path):
    graph = regression()[0]
    graph.save(path)
    content = path.read_bytes()
    for length in (0, 3, 40, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(uf.ModelFileError, match=r"model\.ufz.*cut off"):
            uf.load(path)
    path.write_bytes(content.replace(graph["w"].value.tobytes(), np.ones(3).tobytes()))
    with pytest.raises(uf.ModelFileError, match=r"weights\.safetensors does not match its checksum"):
        uf.load(path)


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return content.getvalue()


LOOKALIKES = {
    "PyTorch checkpoint.*torch.onnx.export": zipped("model/data.pkl", "model/version"),
    "PyTorch checkpoint": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
    "TorchScript": zipped("model/data.pkl", "model/constants.pkl"),
    "safetensors file.*optimum": safetensors.numpy.save({"w": np.ones(2)}),
    "DL4J network.*SameDiff": zipped("configuration.json", "coefficients.bin"),
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
}


@pytest.mark.parametrize("message", LOOKALIKES)
def test_other_kinds_of_file_are_named_with_a_way_forward(message, path):
    path.write_bytes(LOOKALIKES[message])
    with pytest.raises(uf.ModelFileError, match=rf"model\.ufz.*{message}"):
        uf.load(path)


def test_the_first_version_still_opens():
    """Never write this file anew: it stands for those that users have."""
    graph = uf.load(ROOT / "tests/data/version1.ufz")
    x, w = np.array([[1.0, -2], [3, 0.5]]), graph["w"].value
    results = graph.run({"x": x, "axes": [1]}, ["y", "sums", "words"])
    assert_matches(results["y"], abs(x * w**3))
    assert_matches(results["sums"], x.sum(axis=1, keepdims=True))
    assert results["words"].tolist() == ["thaw", b"\xff"]

    # Its loss is the sum of y, and it was saved after one step on x from w = 1, with a momentum of 0.5.
    first = 3 * abs(x).sum(axis=0)
    assert_matches(w, 1 - 0.01 * first)
    uf.Trainer.from_config(graph, "reference").step({"x": x})
    assert_matches(graph["w"].value, w - 0.005 * (0.5 * first + first * w**2))

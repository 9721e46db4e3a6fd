"""What ONNX files hold besides plain nodes, and small models that other tools get wrong."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, write_onnx
from unfreeze import ops
from unfreeze.formats.onnx import import_rules


def model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "shop" : 1]> {text}')


def opened(body, opset=21, inputs="float[] x", **initializers):
    proto = model(f"g ({inputs}) => (y) {{ {body} }}", opset)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    return uf.onnx.from_model(proto)


def f32(values):
    return np.array(values, np.float32)


COLUMNS = f32([[1.2, 2.4, 4, 6, 5.6, 4.8], [1.8, 3.2, 5, 7, 6.4, 5.4]]).T[None, None]
PITFALLS = {
    "an empty name is no bound": (
        13,
        'l = Constant<value_float = 0.0>() y = Clip(x, l, "")',
        [-2, 0.5, 3],
        [0, 0.5, 3],
    ),
    "nor is it a lower one": (13, 'h = Constant<value_float = 1.0>() y = Clip(x, "", h)', [-2, 0.5, 3], [-2, 0.5, 1]),
    "unequal pads": (
        13,
        "y = AveragePool<kernel_shape = [2], pads = [0, 1]>(x)",
        [[[1, 2, 3, 4]]],
        [[[1.5, 2.5, 3.5, 4]]],
    ),
    "automatic pads that count": (
        19,
        'y = AveragePool<kernel_shape = [5, 1], auto_pad = "SAME_LOWER", count_include_pad = 1>(x)',
        np.arange(12).reshape(1, 1, 6, 2),
        COLUMNS,
    ),
    "a computed matrix": (
        13,
        """v = Constant<value = float[4] {1, 2, 3, 4}>() s = Constant<value_ints = [2, 2]>()
        b = Reshape(v, s) y = Gemm(x, b)""",
        [[1, 2]],
        [[7, 10]],
    ),
    "bounds as attributes": (
        9,
        "y = Slice<starts = [1], ends = [1000], axes = [1]>(x)",
        [[1, 2, 3], [4, 5, 6]],
        [[2, 3], [5, 6]],
    ),
    "a sum of nothing": (13, "y = ReduceSum<keepdims = 1>(x)", [], [0]),
    "a sum over no axes": (13, "y = ReduceSum<noop_with_empty_axes = 1>(x)", normal(3, 2, 2), normal(3, 2, 2)),
    "broadcasting from an axis": (
        6,
        "b = Constant<value = float[2] {10, 20}>() y = Add<broadcast = 1, axis = 0>(x, b)",
        [[1, 2], [3, 4]],
        [[11, 12], [23, 24]],
    ),
    "a slope for each channel": (
        6,
        "s = Constant<value = float[2] {2, 3}>() y = PRelu(x, s)",
        [[[-1, 1], [-1, -2]]],
        [[[-2, 1], [-3, -6]]],
    ),
    "the first opset": (
        1,
        "r = Relu<consumed_inputs = [0]>(x) c = Concat(r, x) y = Reshape<shape = [4]>(c)",
        [[-1, 2]],
        [0, 2, -1, 2],
    ),
}


@pytest.mark.parametrize("declared", [True, False], ids=["shape declared", "rank unknown"])
@pytest.mark.parametrize(("opset", "body", "x", "want"), PITFALLS.values(), ids=PITFALLS)
def test_pitfalls(opset, body, x, want, declared):
    graph = opened(body, opset, f"float{list(np.shape(x)) if declared else []} x")
    for engine in ENGINES:
        assert_matches(graph.run({"x": x}, engine=engine)["y"], f32(want))


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        ("ReduceMin", [[3, 1, 2], [0, 5, 4]], [[0, 1, 0], [1, 0, 0]]),
        ("ReduceLogSumExp", np.zeros((3, 3, 4)), np.full((3, 3, 4), 1 / 3)),
        ("ReduceLogSumExp", [[1000, 1000 + np.log(3)]], [[0.25, 0.75]]),
    ],
)
def test_gradients_of_reductions(op, x, want):
    assert_matches(opened(f"y = {op}<axes = [1]>(x)", 13).gradients({"x": x}, "y", "x")["x"], f32(want), 1e-4)


def test_a_plain_initializer_is_a_weight():
    graph = opened("y = MatMul(x, W)", inputs="float[1, 2] x", W=normal(2, 1))
    assert [weight.name for weight in graph.unfreeze()] == ["W"]
    assert graph.gradients({"x": [[1, 2]]}, "y", "W")["W"].tolist() == [[1], [2]]


def test_running_statistics_are_not_weights():
    stored = {name: np.abs(normal(3, seed=seed)) for seed, name in enumerate(["scale", "bias", "mean", "variance"])}
    graph = opened("y = BatchNormalization(x, scale, bias, mean, variance)", inputs="float[n, 3] x", **stored)
    assert [weight.name for weight in graph.unfreeze()] == ["scale", "bias"]
    assert graph.gradients({"x": normal(4, 3)}, "y", "bias")["bias"].tolist() == [4, 4, 4]


def test_scales_are_not_weights_even_where_the_rank_is_unknown():
    graph = opened('t = Mul(x, w) y = Resize(t, "", scales)', w=f32([2, 3]), scales=f32([1, 2]))
    assert [weight.name for weight in graph.unfreeze()] == ["w"]
    assert graph.gradients({"x": [[1, 10]]}, "y", "w")["w"].tolist() == [2, 20]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_initializer_becomes_dense(indices):
    proto = model("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    parts = onnx.numpy_helper.from_array(f32([7, 9]), "w"), onnx.numpy_helper.from_array(np.int64(indices))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    assert uf.onnx.run_model(proto, np.ones((2, 3)))["y"].tolist() == [[1, 8, 1], [1, 1, 10]]
    proto.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(uf.ModelFileError, match=r"'w'.*within the shape"):
        uf.onnx.from_model(proto)


TYPES = {name: code for name, code in onnx.TensorProto.DataType.items() if code and "COMPLEX" not in name}


@pytest.mark.parametrize("source", TYPES)
def test_every_dtype_casts_to_every_other(source):
    steps = [f"a{code} = Cast<to = {code}>(s) b{code} = Cast<to = 1>(a{code})" for code in TYPES.values()]
    if source == "STRING":  # an integer cannot be read from "1.0"
        steps.insert(0, "i = Cast<to = 7>(x) s = Cast<to = 8>(i)")
    else:
        steps.insert(0, f"s = Cast<to = {TYPES[source]}>(x)")
    graph = opened(f"{' '.join(steps)} y = Identity(x)", 25, "float[1] x")
    got = graph.run({"x": [1]}, [f"{step}{code}" for code in TYPES.values() for step in "ab"])
    for code in TYPES.values():
        assert got[f"a{code}"].dtype == onnx.helper.tensor_dtype_to_np_dtype(code)
        assert got[f"b{code}"].tolist() == [1]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("narrow", ["FLOAT8E4M3FN", "FLOAT8E5M2FNUZ", "FLOAT4E2M1", "FLOAT8E8M0"])
def test_gradients_pass_unrounded_through_narrow_floats(narrow, engine):
    body = f"n = Cast<to = {TYPES[narrow]}>(x) t = Transpose(n) a = Cast<to = 1>(t) b = Cast<to = 1>(n) y = Add(a, b)"
    cotangent = f32([1e-7, -0.3, 1e4])
    gradient = opened(body, 25, "float[3] x").gradients({"x": [0.3, 1.7, 1e9]}, "y", "x", [cotangent], engine)
    assert_matches(gradient["x"], 2 * cotangent, 1e-12)


def test_narrow_types_keep_their_bits():
    graph = opened(f"y = BitCast<to = {TYPES['UINT4']}>(x)", 26, "int4[2] x")
    assert graph.run({"x": np.array([-1, 3], ml_dtypes.int4)})["y"].tolist() == [15, 3]
    with pytest.raises(uf.ModelFileError, match="same width"):
        opened(f"y = BitCast<to = {TYPES['UINT8']}>(x)", 26, "int4[2] x")


WEIGHTS = {"w": normal(300), "packed": np.array([-8, 7, 3], ml_dtypes.int4), "half": f32([1.5]).astype("bfloat16")}


def with_external_data(folder):
    folder.mkdir(parents=True)
    path = write_onnx(folder / "model.onnx", "g (float[300] x) => (float[300] y) { y = Mul(x, w) }", **WEIGHTS)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_mapped_and_never_written_to(tmp_path):
    path = with_external_data(tmp_path / "folder")
    graph, before = uf.load(path), path.with_name("weights").read_bytes()
    for name, array in WEIGHTS.items():
        assert (graph[name].dtype, graph[name].value.tolist()) == (array.dtype, array.tolist())
    assert not graph["w"]._array.flags.owndata
    for engine in ENGINES:
        assert_matches(graph.run({"x": np.ones(300)}, engine=engine)["y"], WEIGHTS["w"])
    graph.unfreeze("w")[0].value = np.zeros(300)
    assert path.with_name("weights").read_bytes() == before


def test_a_hub_cache_opens(tmp_path):
    path = with_external_data(tmp_path / "snapshots" / "0123" / "onnx")
    (tmp_path / "blobs").mkdir()
    for file, blob in ((path, "aa"), (path.with_name("weights"), "bb")):
        file.rename(tmp_path / "blobs" / blob)
        file.symlink_to(f"../../../blobs/{blob}")
    assert_matches(uf.load(path)["w"].value, WEIGHTS["w"])


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "cut off"])
def test_external_data_must_be_whole_and_inside_the_folder(way, tmp_path):
    path = with_external_data(tmp_path / "folder")
    outside = path.with_name("weights").rename(tmp_path / "weights")
    path.with_name("link").symlink_to(outside)
    path.with_name("up").symlink_to(tmp_path)
    path.with_name("short").write_bytes(outside.read_bytes()[:100])
    places = {"parent": "../weights", "absolute": str(outside), "link": "link", "linked folder": "up/weights"}
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = places.get(way, "short")
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(uf.ModelFileError, match="inside the model's folder" if way in places else "1200 bytes"):
        uf.load(path)


@pytest.fixture
def _own_handlers():
    yield
    import_rules.USER_RULES.clear()


@pytest.mark.usefixtures("_own_handlers")
def test_a_handler_gives_an_op_values_and_gradients():
    @uf.onnx.register("Fork", domain="shop")
    def fork(x, shift=None, *, gain=1.0):
        return gain * x * x, x if shift is None else x + shift

    graph = opened('a, b = shop.Fork<gain = 3.0>(x, "") y = Add(a, b)')
    assert graph.run({"x": [2]})["y"].tolist() == [14]
    assert graph.gradients({"x": [2]}, "y", "x")["x"].tolist() == [13]
    with pytest.raises(uf.ModelFileError, match=r"shop\.Fork node 'y'.*'colour'"):
        opened('y = shop.Fork<colour = "red">(x)')
    uf.onnx.register("Relu")(ops.abs)
    assert opened("y = Relu(x)").run({"x": [-2]})["y"].tolist() == [2]


def test_the_backend_runs_models_and_nodes():
    proto = model("g (float[2] w, float[2] x) => (y, z) <float[2] w = {1, 2}> { y = Add(x, w) z = Neg(x) }")
    before, prepared = proto.SerializeToString(), uf.onnx.prepare(proto)
    assert proto.SerializeToString() == before
    assert prepared.run([[10, 20]]).y.tolist() == [11, 22]
    assert prepared.run({"x": [10, 20], "w": [0, 0]})["y"].tolist() == [10, 20]
    node = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0)
    assert uf.onnx.run_node(node, [np.zeros((2, 2))])[0].tolist() == [[0.5, 0.5]] * 2
    assert uf.onnx.run_node(node, [np.zeros((2, 2))], opset_version=11)[0].tolist() == [[0.25, 0.25]] * 2
    assert (uf.onnx.supports_device("CPU"), uf.onnx.supports_device("CUDA:0")) == (True, False)
    with pytest.raises(uf.EngineError, match="CUDA"):
        uf.onnx.prepare(proto, "CUDA")


def test_onnx_is_imported_only_when_it_is_used():
    code = "import sys, unfreeze; assert 'onnx' not in sys.modules; assert unfreeze.onnx.supports_device('CPU')"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_any_damage_is_reported_as_a_bad_file(tmp_path):
    text = "g (float[2] x) => (float[2] y) { t = Mul(x, w)  y = Softmax<axis = 0>(t) }"
    whole = (path := write_onnx(tmp_path / "a.onnx", text, w=f32([1, 2]))).read_bytes()
    refused = 0
    for place in range(len(whole)):
        for damaged in (whole[:place], *(whole[:place] + byte + whole[place + 1 :] for byte in (b"\x01", b"\xff"))):
            path.write_bytes(damaged)
            try:
                uf.load(path)
            except uf.ModelFileError:
                refused += 1
    assert refused > 2 * len(whole)

"""Files that are built from the description of the formats."""

import json
import struct
import zipfile

import numpy as np
import pytest

import unfreeze as uf
from tests.formats.samediff.flat_files import CONSTANT, VARIABLE, File, flat_array, java_text, sdnb
from tests.support.helpers import assert_matches, normal

LOGIC = 119
x, w = normal(4, 2), normal(2, 3)


def dense(**layout):
    file = File()
    file.placeholder("x", shape=[-1, 2])
    file.stored("w", w, VARIABLE, **layout)
    file.node("mmul", "x w", "product")
    file.node("relu", "product", "y", 10, slots={18: flat_array(np.array(0, np.float32))})
    file.node("reduce_sum", "y", "loss", 6, slots={10: np.array([False, True]), 11: np.int32([2**31 - 1])})
    file.fields[6] = ["loss"]
    return file


@pytest.fixture
def load(tmp_path):
    return lambda file: uf.load(file.save(tmp_path / "model.zip"))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_each_layout_of_an_array(load, byte_order, order):
    graph = load(dense(byte_order=byte_order, order=order))
    assert (graph["w"].kind, graph["x"].shape, graph.outputs) == ("parameter", (None, 2), [graph["loss"]])
    assert_matches(graph.run({"x": x}, ["y"])["y"], np.maximum(x @ w, 0))


@pytest.mark.parametrize("offsets", [struct.pack("<3q", 0, 1, 3), struct.pack(">4q", 2, 0, 1, 3)])
def test_both_layouts_of_strings(load, offsets):
    file, info = File(), np.int64([1, 2, 1, 1048576, 1, 99])
    file.variable("words", CONSTANT, 50, {4: {0: info, 1: offsets + "aé".encode(), 2: np.int8(50), 3: np.int8(1)}})
    assert load(file)["words"].value.tolist() == ["a", "é"]


def test_the_arguments_of_legacy_ops(load):
    file = File()
    file.placeholder("x", shape=[4, 2])
    file.placeholder("axes", "int32", [1])
    file.variable("none", CONSTANT, 9, {4: {0: np.int64([0, 131072 | 8, 1, 99]), 2: np.int8(6)}})
    reduction = {10: np.array([True, True]), 11: np.int32([0])}
    file.node("var", "x", "biased", 17, slots=reduction | {4: [{0: "biasCorrected", 5: np.array([False])}]})
    file.node("var", "x", "corrected", 17, slots=reduction)
    file.node("reduce_max", "x none", "unreduced", 6)
    file.node("reduce_max", "x axes", "fed", 6)
    file.node("rsub_scalar", "x", "rest", 10, slots={18: flat_array(np.array(1.5))})
    file.node("", "x", "by_number", 3, slots={3: np.int64(29)})
    file.node("renamed", "x x", "by_hash", slots={3: np.int64(-5176033361941572836)})
    got = load(file).run({"x": x, "axes": np.int32([1])})
    wanted = {"biased": x.var(0, keepdims=True), "corrected": x.var(0, keepdims=True, ddof=1), "unreduced": x}
    for name, want in (wanted | {"fed": x.max(1), "rest": 1.5 - x, "by_number": np.tanh(x), "by_hash": x + x}).items():
        assert_matches(got[name], want)


def test_a_legacy_draw_moves_on_with_each_run(load):
    file = File()
    file.stored("unused", w)
    shape = {0: "shape", 2: np.int64([50]), 7: np.int32([1])}
    file.node("distribution_uniform", "", "draw", 20, slots={4: [shape], 8: np.float64([2, 3])})
    graph = load(file)
    first, second = graph.run({})["draw"], graph.run({})["draw"]
    assert first.shape == (50,)
    assert 2 <= first.min() < first.max() < 3
    assert not np.array_equal(first, second)


def test_a_loop_that_fills_a_tensor_array_has_gradients(load):
    file, frame = File(), {4: [{0: "frameName", 6: ["loop"]}]}
    file.placeholder("x", "float64", [2])
    for name, value in {"zero": 0, "one": 1, "three": 3, "all": [-1]}.items():
        file.stored(name, np.array(value, np.int32))
    file.node("tensorarrayv3", "three", "array flow")
    for name, dtype in {"zero": "int32", "flow": "float32", "x": "float64"}.items():
        file.node("enter", name, f"{name}_in", LOGIC, dtype, frame)
        file.node("merge", f"{name}_in {name}_next", f"{name}_now", LOGIC, dtype)
        file.node("switch", f"{name}_now go", f"{name}_last {name}_on", LOGIC, dtype)
        file.node("next_iteration", f"{name}_new", f"{name}_next", LOGIC, dtype)
    file.node("enter", "array", "array_in", LOGIC, slots=frame)
    file.node("less", "zero_now three", "test", dtype="bool")
    file.node("loop_cond", "test", "go", LOGIC, "bool")
    file.node("add", "zero_on one", "zero_new", dtype="int32")
    file.node("multiply", "x_on x_on", "x_new", dtype="float64")
    file.node("tensorarraywritev3", "array_in zero_on x_on flow_on", "flow_new")
    file.node("exit", "flow_last", "filled", LOGIC)
    file.node("tensorarraygatherv3", "array all filled", "powers", dtype="float64")
    graph, feeds = load(file), {"x": np.array([2.0, 3.0])}
    assert graph.run(feeds)["powers"].tolist() == [[2, 3], [4, 9], [16, 81]]
    assert graph.gradients(feeds, of=[uf.ops.sum(graph["powers"])], wrt=["x"])["x"].tolist() == [37, 115]


def test_a_merge_that_the_file_does_not_decide_is_refused(load):
    file = dense()
    file.node("merge", "product y", "either", LOGIC)
    with pytest.raises(uf.ModelFileError, match="does not say whether 'either' takes"):
        load(file)


def test_declared_sizes_that_cannot_hold_are_left_open(load):
    file = dense()
    file.variables[0][3] = np.int64([4, 7])
    with pytest.warns(UserWarning, match="left open: mmul node"):
        graph = load(file)
    assert_matches(graph.run({"x": x}, ["product"])["product"], x @ w)


def test_all_unsupported_ops_are_listed(load):
    file = dense()
    file.node("skipgram", "y", "a")
    file.node("my_op", "a", "b", 120)
    with pytest.raises(uf.UnsupportedOpError, match=r"model\.zip") as caught:
        load(file)
    assert caught.value.ops == ("my_op", "skipgram")


def test_a_cut_off_file_is_named(tmp_path):
    content = dense().content()
    for length in range(4, len(content) - 4, 7):
        (path := tmp_path / "cut.fb").write_bytes(content[:length])
        with pytest.raises(uf.ModelFileError, match=r"cut\.fb.*cut off"):
            uf.load(path)


@pytest.mark.filterwarnings("ignore:the sizes")
def test_damage_raises_no_other_error(tmp_path):
    content, refused = dense().content(), 0
    for place in range(4, len(content), 3):
        (path := tmp_path / "damaged.fb").write_bytes(content[:place] + b"\xf1" + content[place + 1 :])
        try:
            uf.load(path)
        except uf.ModelFileError:
            refused += 1
    assert refused > 50


def with_config(updater, **others):
    file = dense()
    updater["@class"] = f"org.nd4j.linalg.learning.config.{updater['@class']}"
    file.fields[7] = json.dumps({"updater": updater, "minimize": True, "lossVariables": None, **others})
    return file


def test_training_goes_on_from_the_config_and_the_updater_state(load):
    schedules = "org.nd4j.linalg.schedule"
    rate = {
        "@class": f"{schedules}.ExponentialSchedule",
        "scheduleType": "ITERATION",
        "initialValue": 0.4,
        "gamma": 0.5,
    }
    decay = {"@class": "org.nd4j.linalg.learning.regularization.WeightDecay", "applyLR": False}
    decay["coeff"] = {"@class": f"{schedules}.FixedSchedule", "value": 0.01}
    adam = {"@class": "Adam", "learningRate": "NaN", "learningRateSchedule": rate, "beta1": 0.5, "epsilon": 0.1}
    file, m, v = with_config(adam, regularization=[decay], iterationCount=2), w / 3, w * w
    file.fields[8] = [{0: "w", 1: ["V", "M"], 2: [flat_array(v), flat_array(m, order="F")]}]
    graph = load(file)
    uf.Trainer.from_config(graph, "reference").step({"x": x})
    g = x.T @ (x @ w > 0)
    m, v = 0.5 * m + 0.5 * g, 0.999 * v + 0.001 * g * g
    assert_matches(graph["w"].value, w - 0.1 * (1 - 0.999**3) ** 0.5 / (1 - 0.5**3) * m / (v**0.5 + 0.1) - 0.01 * w)


def test_an_unknown_updater_stops_only_the_training(load):
    graph = load(with_config({"@class": "Lion"}))
    with pytest.raises(uf.TrainingError, match="Lion"):
        uf.Trainer.from_config(graph)


def shards():
    """The graph with a small array inline, and a shard with two appended arrays."""
    graph, weights = dense(), File()
    del graph.variables[1][4]
    graph.variable("small", CONSTANT, "int32", {4: {0: np.int64([2]), 1: struct.pack("<2i", 7, 8), 2: np.int8(9)}})
    graph.variable("other", CONSTANT, "float32")
    weights.variable("w", VARIABLE, "float32", {3: np.int64([2, 3]), 4: {0: np.int64([2, 3]), 3: np.int8(1)}})
    weights.variable("other", CONSTANT, "float32", {3: np.int64([4, 2])})
    appended = {"w": w.astype("<f4").tobytes("F"), "other": x.astype("<f4").tobytes()}
    return {"m.shard0-of-2.sdnb": sdnb(graph), "m.shard1-of-2.sdnb": sdnb(weights, appended)}


@pytest.mark.parametrize("name", ["m.sdz", "m.shard0-of-2.sdnb", "m.shard1-of-2.sdnb"])
def test_shards_in_a_folder_or_a_zip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "m.sdz", "w", zipfile.ZIP_DEFLATED) as archive:
        for shard, content in shards().items():
            archive.writestr(shard, content)
            (tmp_path / shard).write_bytes(content)
    graph = uf.load(tmp_path / name)
    assert graph["small"].value.tolist() == [7, 8]
    assert_matches(graph["other"].value, x)
    assert_matches(graph.run({"x": x}, ["product"])["product"], x @ w)


def test_a_single_sdnb_file_and_what_can_be_missing(tmp_path):
    (path := tmp_path / "m.sdnb").write_bytes(sdnb(dense()))
    assert_matches(uf.load(path)["w"].value, w)
    first = shards()["m.shard0-of-2.sdnb"]
    cases = [("m.sdnb", first[:-9], "cut off"), ("m.sdnb", first, "'w': the file holds no value")]
    for name, content, cause in [*cases, ("m.shard0-of-2.sdnb", first, "shard1-of-2.sdnb' is missing")]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(uf.ModelFileError, match=cause):
            uf.load(tmp_path / name)


def test_single_arrays_follow_the_description(tmp_path):
    def block(mode, count_format, name, array):
        return java_text(mode) + struct.pack(count_format, array.size) + java_text(name) + array.tobytes()

    path, current = tmp_path / "w.bin", ("MIXED_DATA_TYPES", ">q")
    uf.nd4j.write_array(path, w)
    info = np.array([2, 2, 3, 3, 1, 8192, 1, 99], ">i8")
    assert path.read_bytes() == block(*current, "LONG", info) + block(*current, "FLOAT", w.astype(">f4"))
    old_info = np.array([2, 2, 3, 1, 2, 0, 1, 102], ">i4")
    path.write_bytes(block("HEAP", ">i", "INT", old_info) + block("HEAP", ">i", "FLOAT", w.T.astype(">f4")))
    assert_matches(uf.nd4j.read_array(path), w)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(uf.ModelFileError, match=r"w\.bin.*cut off"):
        uf.nd4j.read_array(path)
    with pytest.raises(uf.ModelFileError, match="got complex128"):
        uf.nd4j.write_array(path, 1j)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "uint64", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_single_arrays_round_trip(tmp_path, dtype, shape):
    array = uf.ops.cast(abs(np.asarray(9 * normal(*shape))), dtype)
    uf.nd4j.write_array(tmp_path / "a.bin", array)
    np.testing.assert_array_equal(uf.nd4j.read_array(tmp_path / "a.bin"), array, strict=True)

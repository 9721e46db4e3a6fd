"""A seeded run of the fuzzer, and one test for each kind of fault that long runs have found."""

import collections
from random import Random

import ml_dtypes
import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.formats import fuzz_seeds
from tests.formats.fuzz_mutants import mutant, verdict, write_files
from tests.formats.tensorflow import tensorflow_text as text
from tests.formats.tensorflow.tensorflow_text import FLOAT, const, func, function, node, placeholder
from tests.support.helpers import write_onnx


@pytest.mark.parametrize("kind", fuzz_seeds.SEEDS)
def test_a_mutant_runs_or_gets_an_error_of_ours(kind, tmp_path):
    write_files(tmp_path, (seed := fuzz_seeds.SEEDS[kind](tmp_path)).files)
    assert verdict(seed, tmp_path) == ("ran", None)
    outcomes = collections.Counter()
    for number in range(40):
        write_files(tmp_path, mutant(seed, Random(f"{kind} {number}")))
        outcomes[verdict(seed, tmp_path)[0]] += 1
    assert outcomes["refused"]
    assert outcomes["ran"] or kind == "sdz"


@pytest.mark.parametrize("kind", fuzz_seeds.SEEDS)
def test_a_file_that_is_empty_or_half_there_is_refused(kind, tmp_path):
    seed = fuzz_seeds.SEEDS[kind](tmp_path)
    for name, content in seed.files.items():
        for length in (0, len(content) // 2):
            write_files(tmp_path, seed.files | {name: content[:length]})
            assert verdict(seed, tmp_path)[0] == "refused", (name, length)


def refusal(seed, folder, change):
    change(tree := seed.parse())
    write_files(folder, seed.files | seed.encode(tree))
    outcome, error = verdict(seed, folder)
    assert outcome == "refused"
    return str(error)


def assign(holder, name, value):
    holder.__setitem__(name, value) if isinstance(holder, dict | list) else setattr(holder, name, value)


ONNX = {
    "a version from 1 to": lambda it: assign(it.opset_import[0], "version", 0),
    "'value' to be TENSOR, got STRING": lambda it: (
        it.graph.node[1].attribute[0].CopyFrom(onnx.helper.make_attribute("value", "one"))
    ),
    "data for int64 of shape (2, 2)": lambda it: it.graph.node[0].attribute[0].t.dims.append(2),
    "not in a cycle": lambda it: it.graph.node[1].input.__setitem__(0, "z"),
    "'shape' is taken": lambda it: it.graph.node.append(it.graph.node[0]),
    "not negative": lambda it: it.graph.initializer[0].dims.append(-1),
}


@pytest.mark.parametrize("cause", ONNX)
def test_the_cause_in_an_onnx_file_is_named(cause, tmp_path):
    assert cause in refusal(fuzz_seeds.nested_onnx(tmp_path), tmp_path, ONNX[cause])


def test_an_offset_that_is_no_number(tmp_path):
    def change(model):
        next(item for item in model.graph.initializer if item.external_data).external_data[1].value = "soon"

    assert "whole numbers for the offset" in refusal(fuzz_seeds.external_onnx(tmp_path), tmp_path, change)


_LOOP = placeholder("x", FLOAT), node("y", "While", "x", cond=func("goes_on"), body=func("step"))
_TRUE = function("goes_on", "v", ["t:output:0"], const("t", True))
_LIST = const("none", np.zeros(0, np.int32)), const("n", 1)
_LIST += (node("list", "TensorListReserve", "none", "n", element_dtype=FLOAT),)
TENSORFLOW = {
    "'value' to hold a value of kind 'tensor', got 'f'": [node("c", "Const", value=1.0)],
    "'f' to hold a value of kind 'func'": [node("y", "PartitionedCall", f=3)],
    "body of the loop to give 1 values, got 2": [*_LOOP, _TRUE, function("step", "v", "vv")],
    "condition of the loop to give a value": [*_LOOP, function("goes_on", "v", ""), function("step", "v", "v")],
    "'axes' to be one value": [
        const("axes", [0, 0]),
        placeholder("x", FLOAT, 2),
        node("y", "Split", "axes", "x", num_split=1),
    ],
    "'list' to be a tensor|expected a tensor for an input": [
        *_LIST,
        placeholder("x", FLOAT, 2),
        node("y", "Split", "list", "x", num_split=1),
    ],
    "at most 64 axes": [const("ones", [1] * 65), placeholder("x", FLOAT), node("y", "Reshape", "x", "ones")],
    "a short vector": [placeholder("sizes", text.INT, 2**40), const("x", 1.0), node("y", "Reshape", "x", "sizes")],
}


@pytest.mark.parametrize("cause", TENSORFLOW)
def test_the_cause_in_a_graph_def_is_named(cause, tmp_path):
    with pytest.raises(uf.UnfreezeError, match=f"node '.*({cause})"):
        text.load(tmp_path, *TENSORFLOW[cause]).run({"x": [1, 2]})


UFZ = {
    "ufz.json.version to be an integer": lambda it: assign(it[0], "version", {}),
    "graph.json.nodes[1] to have the field 'op'": lambda it: it[1]["nodes"][1].pop("op"),
    "graph.json.variables[0].name to be a string": lambda it: assign(it[1]["variables"][0], "name", 3),
    "training.optimizer to be an object": lambda it: assign(it[1]["training"], "optimizer", None),
    "a type whose parts fit": lambda it: assign(it[1]["variables"][0]["type"]["type"], "sizes", [-1, "x"]),
    "arrays, got -1": lambda it: assign(it[1]["variables"][2], "value", {"array": -1}),
    "the tensor 'w' to have the field 'data_offsets'": lambda it: it[2]["w"].pop("data_offsets"),
    "both branches to take": lambda it: it[1]["bodies"][-1]["inputs"].extend(it[1]["bodies"][-1]["inputs"]),
    "values for the body": lambda it: it[1]["bodies"][0]["inputs"].append("argument"),
}


@pytest.mark.parametrize("cause", UFZ)
def test_the_cause_in_a_ufz_file_is_named(cause, tmp_path):
    assert cause in refusal(fuzz_seeds.SEEDS["ufz-checkpoint"](tmp_path), tmp_path, UFZ[cause])


def test_a_scan_over_nothing(tmp_path):
    def change(tree):
        next(node for node in tree[1]["nodes"] if node["op"] == "scan")["attributes"]["carried"] = 9

    assert "expected a sequence among" in refusal(fuzz_seeds.SEEDS["ufz-of-onnx"](tmp_path), tmp_path, change)


def test_a_name_that_is_not_text_in_a_flat_file(tmp_path):
    content = fuzz_seeds.saved(fuzz_seeds.network(), path := tmp_path / "m.fb")
    path.write_bytes(content.replace(b"loss\0", b"l\xffss\0"))
    with pytest.raises(uf.ModelFileError, match=r"m\.fb.*is not UTF-8"):
        uf.load(path)


@pytest.mark.parametrize("declared", ["int4", "float8_e4m3fn", "float4_e2m1fn"])
def test_an_input_of_another_narrow_dtype_than_its_feed(declared):
    graph = uf.Graph()
    x = graph.placeholder("x", declared, (1,))
    assert graph.run({"x": np.array([3], ml_dtypes.uint4)}, x)["x"].astype(int).tolist() == [3]


def test_an_encrypted_zip(tmp_path):
    content = bytearray(fuzz_seeds.zipped({"m.sdnb": b"SDNB"}))
    content[content.index(b"PK\x01\x02") + 8] |= 1
    (tmp_path / "m.sdz").write_bytes(content)
    with pytest.raises(uf.ModelFileError, match=r"m\.sdz.*encrypted"):
        uf.load(tmp_path / "m.sdz")


def test_attributes_that_onnx_itself_refuses_a_function_for(tmp_path, monkeypatch):
    class Schema:
        has_function, has_context_dependent_function, context_dependent_function_opset_versions = False, True, (1,)

        def get_context_dependent_function_with_opset_version(self, *_):
            raise onnx.shape_inference.InferenceError("bits must be between 1 and 8")

    monkeypatch.setattr("unfreeze.formats.onnx.functions.schema_of", lambda *_: Schema())
    with pytest.raises(uf.ModelFileError, match=r"Novel node 'y'.*bits must be"):
        uf.load(write_onnx(tmp_path / "m.onnx", "g (float x) => (y) { y = Novel(x) }"))


def test_a_damaged_checkpoint_does_not_resume(tmp_path):
    def fit(epochs):
        graph = uf.Graph()
        loss = uf.ops.mean(graph.placeholder("x", "float32", (None,)) * graph.parameter("w", np.float32(1)))
        callbacks = [uf.callbacks.EarlyStopping("loss"), uf.callbacks.Checkpoint(path)]
        uf.Trainer(loss, uf.optim.SGD(0.1), "reference").fit({"x": [1.0, 2]}, epochs, callbacks=callbacks, resume=path)

    path = tmp_path / "m.ufz"
    fit(1)
    (best,) = tmp_path.glob("*.npz")
    best.write_bytes(best.read_bytes()[:-9])
    with pytest.raises(uf.ModelFileError, match=r"\.npz.*cut off"):
        fit(2)
    np.savez(best, np.zeros(5, np.uint8))
    with pytest.raises(uf.ModelFileError, match="another model"):
        fit(2)
    tree = (seed := fuzz_seeds.ufz_seed(path.read_bytes())).parse()
    tree[1]["training"]["progress"] = '{"first_epoch": "one", "order": {}}'
    write_files(tmp_path, seed.encode(tree))
    with pytest.raises(uf.TrainingError, match="first_epoch to be an integer"):
        fit(2)

"""What a model knows and offers already must survive `finetune`."""

import json

import numpy as np
import onnx
import pytest

from tests.finetune.tuning_cases import Tuned, blobs, invoke, mlp, random_weights, save_model, value, write_table
from tests.support.command_line import call_json

X, CLASSES = blobs(raw=False)
X32, OWN = np.float32(X), ["cat", "ant", "bee"]
NAMES = np.array(OWN)[CLASSES]
KNOWING = np.float32([4 * X[k == CLASSES].mean(axis=0) for k in range(3)])


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "data.csv", X, NAMES)


def linear(path, weight, **metadata):
    ends = [value("x", "float32", ["n", 3])], [value("y", "float32", ["n", len(weight)])]
    model = onnx.load(save_model(path, [("Gemm", "x w", "y", {"transB": 1})], *ends, {"w": weight}))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def of_scikit_learn(path, keys=OWN, transform="SOFTMAX"):
    """As its converter writes a logistic regression behind an imputer."""
    is_text, ml = isinstance(keys[0], str), {"domain": "ai.onnx.ml"}
    settings = {"coefficients": KNOWING.ravel().tolist(), "intercepts": [0.0] * 3, "post_transform": transform}
    settings["classlabels_strings" if is_text else "classlabels_ints"] = keys
    node, zipped = onnx.helper.make_node, {"classlabels_strings" if is_text else "classlabels_int64s": keys}
    nodes = [
        node("Imputer", ["x"], ["whole"], imputed_value_floats=[0.0] * 3, replaced_value_float=np.nan, **ml),
        node("LinearClassifier", ["whole"], ["label", "z"], **settings, **ml),
        node("Normalizer", ["z"], ["p"], norm="L1", **ml),
        node("ZipMap", ["p"], ["chances"], **zipped, **ml),
    ]
    key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
    maps = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(key, value("", "float32", None).type))
    outputs = [onnx.helper.make_tensor_value_info("label", key, ["n"]), onnx.helper.make_value_info("chances", maps)]
    graph = onnx.helper.make_graph(nodes, "linear", [value("x", "float32", ["n", 3])], outputs)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


@pytest.mark.parametrize("place", ["nodes", "metadata", "config", "flag"])
def test_classes_keep_the_order_that_the_model_has(tmp_path, table, place):
    path, indexed = tmp_path / "model.onnx", dict(enumerate(OWN))
    if place == "config":
        (tmp_path / "config.json").write_text(json.dumps({"id2label": indexed}))
    metadata = {"names": str(indexed)} if place == "metadata" else {}
    model = of_scikit_learn(path) if place == "nodes" else linear(path, KNOWING, **metadata)
    tuned = Tuned(model, table, "--label", "kind", *["--classes", "cat,ant,bee"] * (place == "flag"), epochs=1)
    assert (tuned.labels, tuned.result["before"]["accuracy"], tuned.accuracy(NAMES, x=X32)) == (OWN, 1, 1)


def test_an_order_that_only_the_weights_show_is_pointed_out(tmp_path, table):
    assert "--classes 'cat,ant,bee'" in Tuned(linear(tmp_path / "m.onnx", KNOWING), table, "--label", "kind").said


def test_a_single_logit_is_kept(tmp_path):
    x, labels = blobs(2, raw=False)
    data = write_table(tmp_path / "data.csv", x, labels)
    tuned = Tuned(linear(tmp_path / "model.onnx", np.float32([[-4, 0, 0]])), data, "--label", "kind", epochs=1)
    assert (tuned.result["head"], tuned.result["before"]["auroc"]) == ("kept", 1)
    assert np.array_equal(tuned(x=np.float32(x)) > 0, labels[:, None])


@pytest.mark.parametrize(
    ("keys", "transform", "names"),
    [(OWN, "SOFTMAX", OWN), ([0, 1, 2], "LOGISTIC", [10, 20]), ([0, 1, 2], "SOFTMAX", list("abcd"))],
)
def test_labels_and_maps_stay_with_the_new_classes(tmp_path, keys, transform, names):
    x, classes = blobs(len(names), raw=False)
    data = write_table(tmp_path / "data.csv", x, wanted := np.array(names)[classes])
    model = of_scikit_learn(tmp_path / "model.onnx", keys, transform)
    tuned = Tuned(model, data, "--label", "kind", "--keep-outputs", lr=0.1)
    labels, chances = tuned.session.run(None, {"x": np.float32(x)})
    assert [item.name for item in tuned.session.get_outputs()] == ["label", "chances"]
    assert labels.tolist() == [max(row, key=row.get) for row in chances] == wanted.tolist()
    assert sum(chances[0].values()) == pytest.approx(1)
    assert [row["label"] for row in call_json("run", tuned.path, data)["predictions"]] == list(map(str, wanted))


def test_other_outputs_stay_in_their_order(tmp_path, table):
    model = onnx.load(path := mlp(tmp_path / "model.onnx", 5, "Softmax", batch=1))
    model.graph.output.insert(0, value("h", "float32", [1, 16]))
    onnx.save(model, path)
    tuned = Tuned(path, table, "--label", "kind", "--keep-outputs")
    assert [array.shape for array in tuned.session.run(["h", "y"], {"x": X32})] == [(120, 16), (120, 3)]
    assert [row["label"] for row in call_json("run", tuned.path, table)["predictions"]] == NAMES.tolist()


def test_zeros_stay_on_request_and_are_pointed_out_otherwise(tmp_path, table):
    pruned = random_weights(w1=(16, 3))["w1"] * (np.arange(48).reshape(16, 3) % 2).astype("f4")
    model = mlp(tmp_path / "model.onnx", weights={"w1": pruned})
    assert "--keep-sparse" in Tuned(model, table, "--label", "kind", epochs=1).said
    saved = onnx.load(Tuned(model, table, "--label", "kind", "--keep-sparse").path).graph
    after = next(onnx.numpy_helper.to_array(item) for item in saved.initializer if item.name == "w1")
    assert np.array_equal(after == 0, pruned == 0)
    assert not np.allclose(after, pruned)
    assert "Where" not in [node.op_type for node in saved.node]


@pytest.mark.parametrize("has_own", [True, False])
def test_missing_values_go_to_an_imputer(tmp_path, has_own):
    cells = X.astype(object)
    cells[::7, 2], cells[3, 2] = "", "NA"
    data = write_table(tmp_path / "data.csv", cells, NAMES)
    model = (of_scikit_learn if has_own else mlp)(tmp_path / "model.onnx")
    if not has_own:
        assert "row 2, column 'c': the value is missing" in invoke(model, data, "--label", "kind").stderr
    tuned = Tuned(model, data, "--label", "kind", *["--impute"] * (not has_own))
    fill = 0 if has_own else np.median([cell for cell in cells[:, 2] if not isinstance(cell, str)])
    assert tuned(x=np.float32([[0.1, 0.2, np.nan]])) == pytest.approx(tuned(x=np.float32([[0.1, 0.2, fill]])))
    assert [row["label"] for row in call_json("run", tuned.path, data)["predictions"]] == NAMES.tolist()


def test_cached_features_teach_the_head_what_the_whole_model_would(tmp_path, table, monkeypatch):
    given = mlp(tmp_path / "model.onnx", 5), table, "--label", "kind", "--train", "head"
    assert "The loss settled" in invoke(*given).stderr
    cached = Tuned(*given)
    monkeypatch.setattr("unfreeze.finetune.caching._MOST_BYTES", 0)
    plain = Tuned(*given)
    assert ["just once" in tuned.said for tuned in (cached, plain)] == [True, False]
    assert cached(x=X32) == pytest.approx(plain(x=X32), abs=1e-4)

"""What is refused, layers of the user's, and values that other tools got wrong."""

import h5py
import numpy as np
import pytest

import unfreeze as uf
from tests.formats.keras import plain_files
from tests.formats.keras.plain_files import write
from tests.formats.keras.recorded import unpack
from tests.support.command_line import call
from unfreeze.formats.keras.rules import USER_RULES

DENSE = ("Dense", {"name": "dense", "units": 1, "use_bias": False})


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "model.h5"
    USER_RULES.clear()


def result(path, x):
    (y,) = uf.load(path).run({"x": x}).values()
    return y.ravel().tolist()


@pytest.mark.parametrize(
    ("options", "bias", "wanted"), [({"reset_after": True}, [[0.1] * 3, [0.4] * 3], 0.30520), ({}, [0.5] * 3, 0.31669)]
)
def test_reset_after(path, options, bias, wanted):
    weights = {"gru": {"kernel": [[0.5] * 3], "recurrent_kernel": [[1] * 3], "bias": bias}}
    write(path, ("GRU", {"name": "gru", "units": 1, **options}), weights=weights, shape=(2, 1))
    assert result(path, [[[1], [2]]]) == pytest.approx([wanted], abs=1e-5)


@pytest.mark.parametrize(("version", "wanted"), [("2.15.0", [0, 0.7, 1]), ("3.0.0", [0.04167, 0.66667, 0.91667])])
def test_hard_sigmoid(path, version, wanted):
    write(path, ("Activation", {"name": "a", "activation": "hard_sigmoid"}), shape=(3,), version=version)
    assert result(path, [[-2.75, 1, 2.5]]) == pytest.approx(wanted, abs=1e-5)


def test_an_embeddings_mask_reaches_the_lstm(path):
    table = ("Embedding", {"name": "table", "input_dim": 3, "output_dim": 1, "mask_zero": True})
    lstm = {"kernel": [[1] * 4], "recurrent_kernel": [[1] * 4], "bias": [0] * 4}
    weights = {"table": {"embeddings": [[3], [1], [-1]]}, "lstm": lstm}
    write(path, table, ("LSTM", {"name": "lstm", "units": 1}), weights=weights, shape=(4,))
    assert result(path, [[1, 0, 2, 0]]) == pytest.approx([-0.00019], abs=1e-5)


def test_a_lambda_is_refused_by_name_until_it_is_registered(path):
    write(path, ("Lambda", {"name": "twice", "function": ["bytecode", None, None], "arguments": {"factor": 2}}))
    with pytest.raises(uf.UnsupportedOpError, match=r"(?s)Lambda layer 'twice'.*keras.register\('twice'\)") as caught:
        uf.load(path)
    assert caught.value.ops == ("Lambda",)
    uf.keras.register("twice")(lambda x, factor: x * factor)
    assert result(path, [[1, 2]]) == [2, 4]


def test_a_custom_layer_trains_and_is_written_back(path):
    uf.keras.register("Scale")(lambda x, gain, offset: x * gain + offset)
    graph = uf.load(plain_files.custom(path))
    (gain,) = graph.unfreeze()
    assert gain.name == "scale/gain"
    uf.Trainer(uf.ops.sum(graph["scale"]), uf.optim.SGD(1.0)).step({"x": [[1, 2]]})
    graph.save(path)
    assert result(path, [[1, 1]]) == [1.5, 1.5]


def test_a_handler_of_the_wrong_shape_and_a_custom_activation(path):
    uf.keras.register("Scale")(lambda x: x)
    with pytest.raises(uf.ModelFileError, match=r"inputs and weights of the shapes \[\('batch', 2\), \(2,\)\]"):
        uf.load(plain_files.custom(path))
    write(path, ("Activation", {"name": "a", "activation": "cube"}))
    with pytest.raises(uf.UnsupportedOpError, match=r"register\('cube'\)"):
        uf.load(path)
    uf.keras.register("cube")(lambda x: x * x * x)
    assert result(path, [[1, 2]]) == [1, 8]


def test_a_setting_that_is_not_understood_is_not_passed_over(path):
    write(path, ("Dense", DENSE[1] | {"step_dim": 4}), weights={"dense": {"kernel": [[1], [2]]}})
    with pytest.raises(uf.UnsupportedOpError, match=r"\['step_dim'\]"):
        uf.load(path)


def test_a_cut_gets_past_a_lambda(path):
    write(path, DENSE, ("Lambda", {"name": "last"}), weights={"dense": {"kernel": [[1], [2]]}})
    assert uf.load(path, outputs="dense").run({"x": [[1, 1]]})["dense"].tolist() == [[3]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({}, "expected 1 weights"), ({"kernel": np.ones((2, 5))}, "shape of its kernel"), ({"gamma": [1]}, "other kinds")],
)
def test_weights_that_do_not_fit(path, arrays, message):
    with pytest.raises(uf.ModelFileError, match=message):
        uf.load(write(path, DENSE, weights={"dense": arrays}))


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_nothing_is_read_from_another_file(path, way):
    other = write(path.with_name("other.h5"), DENSE, weights={"dense": {"kernel": [[1], [2]]}})
    write(path, DENSE, weights={"dense": {"kernel": [[0], [0]]}})
    with h5py.File(path, "r+") as file:
        del file[name := "model_weights/dense/kernel"]
        if way == "link":
            file[name] = h5py.ExternalLink(str(other), name)
        elif way == "storage":
            file.create_dataset(name, (2, 1), "float32", external=[(str(other), 0, 8)])
        else:
            layout = h5py.VirtualLayout((2, 1), "float32")
            layout[:] = h5py.VirtualSource(str(other), name, (2, 1))
            file.create_virtual_dataset(name, layout)
    with pytest.raises(uf.ModelFileError, match="holds everything itself"):
        uf.load(path)


def test_a_vast_dataset_in_a_small_file_is_past_the_limit(path):
    with h5py.File(write(path, DENSE, weights={"dense": {"kernel": 0}}), "r+") as file:
        del file[name := "model_weights/dense/kernel"]
        file.create_dataset(name, (2**20, 2**20), "float32", chunks=(64, 64))
    with pytest.raises(uf.ModelFileError, match="UNFREEZE_MAX_BYTES"):
        uf.load(path)


def test_a_cut_off_file(path):
    path.write_bytes(write(path, DENSE).read_bytes()[:900])
    with pytest.raises(uf.ModelFileError, match="damaged or cut-off"):
        uf.load(path)


def test_inspect_works_where_load_refuses(path):
    assert "Keras 3." in call("inspect", unpack(path.parent, 3, "adam.keras")).output
    assert "Scale" in call("inspect", plain_files.custom(path)).output

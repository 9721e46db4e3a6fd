"""Whatever holds the right numbers can be fed, and nothing is changed on the way in but by rounding a float."""

import array

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches
from unfreeze import ops

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return X


class OnlyInterface:
    __array_interface__ = X.__array_interface__


class Elsewhere:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("this tensor is on another device")


FORMS = {
    "list": X.tolist(),
    "tuples of ints": ((0, 1, 2), (3, 4, 5)),
    "list of rows": list(X),
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "int32": X.astype(np.int32),
    "uint8": X.astype(np.uint8),
    "objects": X.astype(object),
    "Fortran": np.asfortranarray(X),
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "read-only": np.broadcast_to(X, X.shape),
    "byte-swapped": X.astype(X.dtype.newbyteorder()),
    "byte-swapped int64": X.astype(np.dtype("int64").newbyteorder()),
    "misaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(2, 3),
    "subclass": X.view(np.recarray),
    "buffers": [array.array("f", row) for row in X],
    "memoryview": memoryview(X),
    "DLPack": OnlyDLPack(X),
    "__array__": OnlyArray(),
    "__array_interface__": OnlyInterface(),
}
every_form = pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)


def echo(data, dtype, shape=None, engine="reference"):
    graph = uf.Graph()
    return graph.run({"x": data}, (graph.placeholder("x", dtype, shape) * 1).rename("y"), engine)["y"]


@every_form
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_as_a_feed(data, dtype, engine):
    got = echo(data, dtype, (None, 3), engine)
    assert type(got) is np.ndarray
    assert_matches(got, X.astype(dtype))


@every_form
def test_as_a_value_a_cotangent_an_operand_and_a_batch(data):
    graph = uf.Graph()
    x, w = graph.placeholder("x", "float32", (2, 3)), graph.parameter("w", np.zeros((2, 3), np.float32))
    w.value = data
    assert_matches(w.value, X)
    assert_matches(graph.gradients({x: data}, [x * w], ["x"], [data])["x"], X * X)
    assert_matches(*graph.run({x: X}, ops.add(x, data)).values(), X + X)
    assert uf.Trainer(ops.sum(x * w), uf.optim.SGD(1), "reference").step({x: data}) == 55
    assert not w.value.any()
    assert X.sum() == 15


@pytest.mark.parametrize("engine", ENGINES)
def test_scalars(engine):
    for data, dtype in [(2, "float32"), (0.1, "float32"), (2.0, "int64"), (True, "int32"), (np.float64(3), "uint8")]:
        assert_matches(echo(data, dtype, (), engine), np.array(data, dtype))


@pytest.mark.parametrize(
    ("data", "dtype"),
    [([2**63 + 1, 1], "uint64"), ([2**60 + 1, 1.0], "int64"), (np.array([2**62 + 1, 1.0], object), "int64")],
)
def test_large_integers_keep_every_digit(data, dtype):
    assert echo(data, dtype).tolist() == [data[0], 1]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1, 2.5], "int64"),
        ([np.nan], "int32"),
        ([np.inf], "int64"),
        (np.float64(2**63), "int64"),
        (np.int64([2**31]), "int32"),
        (np.int8([-1]), "uint64"),
        (np.uint64([2**63]), "int64"),
        ([2**63 + 1, -1], "uint64"),
        ([256], "uint8"),
        ([2**24 + 1], "float32"),
        (np.int64([2**53 + 1]), "float64"),
        (np.int64([2**63 - 1]), "float64"),
        (np.int32([2049]), "float16"),
        ([1e300], "float32"),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(data, dtype):
    with pytest.raises(uf.FeedError, match=f"'x': expected {dtype}, which cannot hold the value"):
        echo(data, dtype)


@pytest.mark.parametrize(
    "data",
    [
        None,
        {"a": 1},
        [[1], [2, 3]],
        "1",
        [1j],
        iter([1]),
        [2**70],
        np.ma.array([1.0]),
        np.datetime64(1, "s"),
        Elsewhere(),
    ],
    ids=lambda data: type(data).__name__,
)
def test_what_is_no_array_of_real_numbers_is_refused(data):
    with pytest.raises(uf.FeedError, match="the feed for 'x'"):
        echo(data, "float32")

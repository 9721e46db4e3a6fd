"""What ONNX's node tests leave out: older opsets, odd arguments, symbolic sizes and the ml domain."""

import numpy as np
import onnx
import pytest
from onnx import helper

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime, write_onnx

CUBE, MATRIX = normal(2, 3, 4), normal(3, 5)
WHOLE = np.array([[7, -3, 2], [-8, 5, -5]], np.int32)


def i64(*values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


def words(*items):
    return np.array(items, object)


def one_node(path, op, opset, x, *constants, outputs=1, domain="", **attributes):
    """`x` is fed, and the other inputs are stored. None is an empty name."""
    names = ["" if array is None else f"c{place}" for place, array in enumerate(constants)]
    node = helper.make_node(op, ["x", *names], [f"y{place}" for place in range(outputs)], domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        "graph",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [onnx.numpy_helper.from_array(np.asarray(c), name) for name, c in zip(names, constants, strict=True) if name],
    )
    opsets = [helper.make_opsetid(*entry) for entry in {"": 18, domain: opset}.items()]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def case(op, opset, *inputs, **attributes):
    return pytest.param(op, opset, inputs, attributes, id=f"{op}-{opset}")


def ml(op, *inputs, opset=1, **attributes):
    return case(op, opset, *inputs, domain="ai.onnx.ml", **attributes)


def forest(prefix, ids, weights):
    """Two trees, with every comparison and an odd numbering, and one that is a single leaf."""
    leaves = [(0, 5), (0, 3), (0, 4), (1, 2), (1, 4), (1, 6), (1, 7), (1, 8), (2, 0)]
    leq, lt, gte, gt, eq, neq = (f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
    return {
        "nodes_treeids": [0] * 5 + [1] * 9 + [2],
        "nodes_nodeids": [0, 5, 2, 3, 4, *range(9), 0],
        "nodes_modes": [leq, "LEAF", gt, "LEAF", "LEAF", lt, gte, "LEAF", eq, "LEAF", neq, *["LEAF"] * 4],
        "nodes_featureids": [0, 0, 1, 0, 0, 2, 1, 0, 0, 0, 1, 0, 0, 0, 0],
        "nodes_values": [0.0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        "nodes_truenodeids": [5, 0, 3, 0, 0, 1, 3, 0, 6, 0, 7, 0, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0, 2, 5, 0, 4, 0, 8, 0, 0, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0],
        f"{prefix}_treeids": [tree for tree, _ in leaves],
        f"{prefix}_nodeids": [node for _, node in leaves],
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights.tolist(),
    }


ROWS = np.random.default_rng(0).choice(f32([-1, 0, 1, 2, np.nan]), (60, 3))
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
GRAMS = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "ngram_counts": [0, 2, 6]}
SVM = {"support_vectors": normal(24).tolist(), "kernel_params": [0.3, 1.0, 3.0]}
BINARY = {"classlabels_int64s": [0, 1], "outputs": 2}

CASES = [
    *(case(f"Reduce{name}", 11, np.abs(CUBE), axes=[0, -1], keepdims=0) for name in REDUCTIONS),
    *(case(f"Reduce{name}", 13, WHOLE) for name in ("L1", "L2", "Mean", "Prod", "SumSquare")),
    case("ReduceSum", 13, f32([])),
    case("ReduceSum", 13, normal(3, 2, 2), noop_with_empty_axes=1),
    case("ArgMin", 7, WHOLE, axis=1),
    case("Clip", 7, MATRIX, min=-0.5),
    case("Clip", 13, f32([-2, 0.5, 3]), f32(0), None),
    case("Clip", 13, WHOLE, None, np.int32(3)),
    case("Div", 7, WHOLE, np.int32(-2)),
    case("Pow", 12, WHOLE, f32(2)),
    case("Pow", 12, MATRIX, np.int64(3)),
    case("Mean", 8, MATRIX, normal(5), normal(3, 1)),
    case("Slice", 9, f32([[1, 2, 3], [4, 5, 6]]), starts=[1], ends=[1000], axes=[1]),
    case("Slice", 10, MATRIX, i64(-100, 1), i64(-200, 9), i64(1, 0), i64(-1, 1)),
    case("Slice", 13, MATRIX, *(np.array([n], np.int32) for n in (-1, -(2**31), -1, -2))),
    case("Pad", 7, MATRIX, pads=[1, -1, 0, 2], value=1.5),
    case("Pad", 10, MATRIX, pads=[0, 2, 1, -1], mode="reflect"),
    case("Pad", 11, MATRIX, i64(1, -2, 0, 3), mode="edge"),
    case("Pad", 18, CUBE, i64(1, 0, 2, 1), f32([7]), i64(-1, 0)),
    case("Split", 7, MATRIX, split=[2, 3], axis=1, outputs=2),
    case("Split", 11, CUBE, axis=-1, outputs=2),
    case("Split", 18, MATRIX, axis=1, num_outputs=3, outputs=3),
    case("Squeeze", 11, normal(1, 3, 1), axes=[-1]),
    case("Unsqueeze", 11, MATRIX, axes=[3, 0]),
    case("Expand", 8, normal(3, 1), i64(2, 1, 4)),
    case("Expand", 13, words("a", "b"), i64(2, 1)),
    case("Tile", 7, MATRIX, i64(2, 0)),
    case("TopK", 9, MATRIX, k=2, outputs=2),
    case("TopK", 10, MATRIX, i64(2), axis=0, outputs=2),
    case("Scatter", 9, MATRIX, i64([1, 0]), normal(1, 2), axis=0),
    case("GatherElements", 11, MATRIX, i64([4, -1, 0]), axis=1),
    case("GatherND", 12, CUBE, i64([-1], [0]), batch_dims=1),
    case("OneHot", 11, i64([0, -1], [5, -4]), i64(3), f32([2, 7]), axis=0),
    case("Range", 11, f32(0.5), f32(2), f32(0.25)),
    case("DepthToSpace", 7, normal(2, 8, 2, 3), blocksize=2),
    case("NonZero", 9, WHOLE > 0),
    case("Compress", 9, MATRIX, np.array([False, True]), axis=1),
    case("DFT", 17, normal(2, 6, 3, 1), np.int64(8), onesided=1),
    case("DFT", 17, normal(2, 3, 5, 2), np.int64(4), axis=2, inverse=1),
    case("STFT", 17, normal(2, 20, 1), np.int64(3), normal(8), onesided=0),
    case("HammingWindow", 17, np.array(7), periodic=0),
    case("MelWeightMatrix", 17, np.array(20), np.int64(64), np.int64(16000), f32(50), f32(7000)),
    case(
        "TfIdfVectorizer",
        9,
        np.random.default_rng(0).choice(words("a", "b", "c", "?"), (3, 30)),
        pool_strings=list("ab" + "abca" + "abcaba"),
        ngram_indexes=[*range(6)],
        weights=normal(6).tolist(),
        mode="TFIDF",
        **GRAMS,
    ),
    case(
        "TfIdfVectorizer", 9, i64(1, 2), pool_int64s=[1, 2, 1, 2, 2, 1], ngram_indexes=[5, 0, 2, 1], mode="IDF", **GRAMS
    ),
    ml("LabelEncoder", f32([2, np.nan, 5]), opset=2, keys_floats=[5.0, 2.0], values_strings=["five", "two"]),
    ml("CategoryMapper", words("b", "x"), cats_strings=["a", "b"], cats_int64s=[4, 9], default_int64=0),
    ml("OneHotEncoder", i64([4, 1], [9, 4]), cats_int64s=[9, 4]),
    ml("ArrayFeatureExtractor", normal(5), i64(3, 0)),
    ml("FeatureVectorizer", MATRIX, normal(3, 2), inputdimensions=[4, 3]),
    ml("Imputer", ROWS, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan),
    ml("Scaler", WHOLE, offset=[1.0, 2.0, 3.0], scale=[0.5, 0.25, 3.0]),
    *(ml("Normalizer", MATRIX * f32([[1], [0], [1]]), norm=norm) for norm in ("MAX", "L1", "L2")),
    *(
        ml("SVMRegressor", CUBE[0], n_supports=6, coefficients=normal(6).tolist(), rho=[0.5], kernel_type=kernel, **SVM)
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    *(
        ml(
            "SVMClassifier",
            normal(30, 4),
            vectors_per_class=counts,
            coefficients=normal(6 * (len(counts) - 1)).tolist(),
            rho=rho,
            classlabels_ints=[7, 8, 9][: len(counts)],
            kernel_type="RBF",
            outputs=2,
            **SVM,
        )
        for counts, rho in (([2, 4], [0.1]), ([1, 3, 2], [0.1, -0.2, 0.0]))
    ),
    ml("LinearRegressor", MATRIX, coefficients=normal(10).tolist(), intercepts=[1.0, 2.0], targets=2),
    ml(
        "LinearClassifier",
        MATRIX,
        coefficients=normal(15).tolist(),
        intercepts=[1.0, 0.0, -1.0],
        classlabels_strings=["a", "b", "c"],
        post_transform="SOFTMAX",
        outputs=2,
    ),
    *(
        ml(
            "TreeEnsembleRegressor",
            ROWS,
            n_targets=3,
            aggregate_function=aggregate,
            **forest("target", [0, 1, 2] * 3, normal(9)),
        )
        for aggregate in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    ml("TreeEnsembleRegressor", ROWS, n_targets=1, base_values=[2.0], **forest("target", [0] * 9, normal(9))),
    *(
        ml(
            "TreeEnsembleClassifier",
            ROWS,
            classlabels_strings=["a", "b", "c"],
            post_transform=transform,
            outputs=2,
            **forest("class", [0, 1, 2] * 3, np.abs(normal(9))),
        )
        for transform in ("SOFTMAX", "SOFTMAX_ZERO")
    ),
    ml("TreeEnsembleClassifier", ROWS, **BINARY, **forest("class", [0] * 9, np.abs(normal(9)) / 4)),
    ml(
        "TreeEnsembleClassifier",
        ROWS,
        post_transform="LOGISTIC",
        base_values=[0.25],
        **BINARY,
        **forest("class", [0] * 9, normal(9)),
    ),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "attributes"), CASES)
def test_a_node_agrees_with_onnxruntime(op, opset, inputs, attributes, tmp_path):
    path, feeds = one_node(tmp_path / "model.onnx", op, opset, *inputs, **attributes), {"x": inputs[0]}
    graph, expected = uf.load(path), run_in_onnxruntime(path, feeds)
    for engine in ENGINES:
        for got, want in zip(graph.run(feeds, engine=engine).values(), expected, strict=True):
            assert_matches(got, want)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        ("ReduceMin", f32([[3, 1, 2], [0, 5, 4]]), f32([[0, 1, 0], [1, 0, 0]])),
        ("ReduceLogSumExp", np.zeros((3, 3, 4), np.float32), np.full((3, 3, 4), 1 / 3, np.float32)),
        ("ReduceL2", f32([[0, 0], [3, 4]]), f32([[0, 0], [0.6, 0.8]])),
    ],
)
def test_gradients_of_reductions(op, x, want, engine, tmp_path):
    graph = uf.load(one_node(tmp_path / "model.onnx", op, 13, x, axes=[1]))
    assert_matches(graph.gradients({"x": x}, "y0", "x", engine=engine)["x"], want)


def test_the_shape_arithmetic_of_exporters_compiles_as_one_stage(tmp_path):
    path = write_onnx(
        tmp_path / "model.onnx",
        """
        graph (float[batch, length, 4] x) => (float[?, ?] y, float[?, ?, ?] padded)
        <int64 one = {1}, int64[1] front = {0}, int64[1] second = {1}, int64[1] keep = {-1}, float start = {0},
         float step = {1}, int64[1] three = {3}, int64[4] none = {0, 0, 0, 0}> {
            shape = Shape(x)
            length = Gather(shape, one)
            limit = Cast<to = 1>(length)
            positions = Range(start, limit, step)
            batch = Slice(shape, front, second)
            target = Concat<axis = 0>(batch, keep)
            rank = Shape(target)
            ones = ConstantOfShape<value = int64[1] {1}>(rank)
            minus = Neg(ones)
            is_kept = Equal(target, minus)
            sizes = Where(is_kept, ones, target)
            positive = Abs(sizes)
            y = Expand(positions, positive)
            total = ReduceProd(shape)
            both = ReduceSum(shape)
            rest = Mod<fmod = 1>(total, three)
            pads = Concat<axis = 0>(none, rest, both)
            padded = Pad(x, pads)
        }
        """,
    )
    graph = uf.load(path)
    assert graph.outputs[0].shape == ("batch", "length")
    for feeds in ({"x": normal(2, 5, 4)}, {"x": normal(1, 3, 4)}):
        for got, want in zip(
            graph.run(feeds, engine="compiled").values(), run_in_onnxruntime(path, feeds), strict=True
        ):
            assert_matches(got, want)
        assert graph.explain(feeds).fallbacks == ()


@pytest.mark.parametrize(
    ("op", "x", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomNormalLike", np.zeros((40, 100), np.int32), {"dtype": 11, "mean": 3.0, "scale": 2.0}, "float64", 3, 2),
        ("RandomUniformLike", np.zeros(4000, np.float16), {"low": 1.0, "high": 4.0}, "float16", 2.5, 0.75**0.5),
        ("Bernoulli", np.full(4000, 0.2, np.float32), {"dtype": 9}, "bool", 0.2, 0.4),
        ("Multinomial", np.log(f32([[1, 4], [2, 8]])), {"sample_size": 2000}, "int32", 0.8, 0.4),
    ],
)
def test_random_ops_have_their_moments_and_follow_their_seed(op, x, attributes, dtype, mean, deviation, tmp_path):
    path = one_node(tmp_path / "model.onnx", op, 18, x, seed=5.0, **attributes)
    graph = uf.load(path)
    first, second, again = (item.run({"x": x})["y0"] for item in (graph, graph, uf.load(path)))
    assert (first.dtype, first.size) == (dtype, 4000)
    assert first.mean(dtype=float) == pytest.approx(mean, abs=0.06 * deviation)
    assert first.std(dtype=float) == pytest.approx(deviation, rel=0.06)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)


def test_a_random_op_without_inputs_draws_anew_on_each_run(tmp_path):
    graph = uf.load(write_onnx(tmp_path / "model.onnx", "g () => (float[9] y) { y = RandomNormal<shape = [9]>() }"))
    assert not np.array_equal(graph.run()["y"], graph.run()["y"])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_write_past_the_end_of_a_cache_is_an_error(engine, tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 24]>
        g (int64[2] starts) => (float[2, 3, 4] y) { y = TensorScatter(cache, update, starts) }"""
    graph = uf.load(write_onnx(tmp_path / "model.onnx", text, cache=CUBE, update=normal(2, 2, 4)))
    with pytest.raises(uf.OpError, match="out of range"):
        graph.run({"starts": i64(1, 2)}, engine=engine)


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes"),
    [
        case("Pad", 11, MATRIX, i64(1, 1)),
        case("Tile", 13, MATRIX, i64(2)),
        case("Split", 13, MATRIX, outputs=2),
        case("BitShift", 11, np.uint8([1]), np.uint8([1]), direction="UP"),
        case("DFT", 17, normal(2, 4, 2), axis=-1),
        ml(
            "TreeEnsembleRegressor",
            ROWS,
            n_targets=1,
            **forest("target", [0] * 9, normal(9)) | {"nodes_truenodeids": [0] * 15},
        ),
    ],
)
def test_a_wrong_node_is_refused_when_it_is_read(op, opset, inputs, attributes, tmp_path):
    with pytest.raises(uf.ModelFileError, match=f"(?s){op}.*expected"):
        uf.load(one_node(tmp_path / "model.onnx", op, opset, *inputs, **attributes))

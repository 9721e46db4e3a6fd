"""ONNX's sub-graphs, functions and containers, judged by ONNX Runtime and by derivatives worked out by hand."""

import pickle

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime, write_onnx

engines = pytest.mark.parametrize("engine", ENGINES)


def opset(version):
    return f'<ir_version: 10, opset_import: ["" : {version}, "local" : 1]>'


def count(n):
    return np.array(n, np.int64)


X, YES, NO = normal(3, 2), np.array(True), np.array(False)
COUNTED = """g (int64 n, bool go, float[a, 2] x) => (float[a, 2] y, float[m, a, 2] all) {
    y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[a, 2] v) => (bool d, float[a, 2] w, float[a, 2] s) {
        d = Identity(c)  t = Tanh(v)  w = Mul(t, x)  f = Cast<to = 1>(i)  s = Add(v, f) }> }"""
BREAKING = """g (bool go, float[3, 2] x) => (float[3, 2] y, float[m, 3, 2] all) {
    y, all = Loop("", go, x) <body = b (int64 i, bool c, float[3, 2] v) => (bool d, float[3, 2] w, float[3, 2] s) {
        two = Constant<value_int = 2>()  d = Less(i, two)  w = Mul(v, x)  s = Tanh(v) }> }"""
GROWING = """g (int64 n, float[3, 2] x) => (float[m, 2] y) { go = Constant<value = bool {1}>()
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[k, 2] v) => (bool d, float[l, 2] w) {
        t = Tanh(v)  w = Concat<axis = 0>(v, t)  size = Size(w)  most = Constant<value_int = 40>()
        d = Less(size, most) }> }"""
NESTED = """g (int64 n, float[3, 2] x) => (float[3, 2] y) { go = Constant<value = bool {1}>()
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[3, 2] v) => (bool d, float[3, 2] w) {
        d = Identity(c)  one = Constant<value_int = 1>()  early = Less(i, one)
        w = If(early) <then_branch = t () => (float[3, 2] r) { r = Mul(v, x) },
                       else_branch = e () => (float[3, 2] r) <float[2] k = {2, 3}> { r = Mul(v, k) }> }> }"""
RANKS = """g (float[a, b] x) => (float y) { s = Shape<start = 1>(x)
    one = Constant<value_ints = [1]>()  c = Equal(s, one)
    z = If(c) <then_branch = t () => (r) { r = Squeeze(x, one) }, else_branch = e () => (r) { r = Identity(x) }>
    p = Softmax<axis = 0>(z)  q = Transpose(p)  r2 = MatMul(q, z)  y = ReduceSum<keepdims = 0>(r2) }"""
GUARDED = """g (bool c, float[3, 2] x) => (float[a, b] y) {
    y = If(c) <then_branch = t () => (r) { u = Transpose(x)  r = MatMul(x, u) },
               else_branch = e () => (r) { s = Constant<value_ints = [5, -1]>()  r = Reshape(x, s) }> }"""
SCAN = """g (float[3] h, float[3, n] x) => (float[3] y, float[3, n] all) {
    y, all = Scan<num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [1, 0],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[3] v, float[3] p, float[3] q) => (float[3] w, float[3] s) {
            t = Tanh(v)  w = Add(t, p)  s = Mul(w, q) }>(h, x, x) }"""
BATCHED_SCAN = """g (int64[2] n, float[2, 3] h, float[2, 4, 3] x) => (float[2, 3] y, float[2, 4, 3] all) {
    y, all = Scan<num_scan_inputs = 1, directions = [1],
        body = b (float[3] v, float[3] p) => (float[3] w, float[3] s) { t = Tanh(v)  w = Add(t, p)  s = Mul(w, p) }
    >(n, h, x) }"""
PIECES = """g (float[n, 2] x) => (float[m, 2] y, float z) {
    two = Constant<value_int = 2>()  zero = Constant<value_int = 0>()
    last = Constant<value_int = -1>()  parts = SplitToSequence(x, two)
    bent = SequenceMap<body = b (float[k, 2] p) => (float[k, 2] q) { q = Tanh(p) }>(parts)
    more = SequenceInsert(bent, x, zero)  y = ConcatFromSequence<axis = 0>(more)
    head = SequenceAt(parts, zero)  tail = SequenceAt(parts, last)  a = Size(head)  b = Size(tail)
    same = Equal(a, b)  z = If(same) <then_branch = t () => (r) { r = Constant<value_float = 1.0>() },
                                      else_branch = e () => (r) { r = Constant<value_float = 2.0>() }> }"""
FED_AXES = """g (float[3, 2] x, int64[1] axes, int64[1] steps) => (float y) {
    from = Constant<value_ints = [0]>()  to = Constant<value_ints = [9]>()  part = Slice(x, from, to, axes, steps)
    sums = ReduceSum(part, axes)  turned = Transpose(sums)  p = MatMul(turned, sums)
    y = ReduceMax<keepdims = 0>(p) }"""
FUNCTIONS = f"""{opset(21)} g (float[3, 2] x) => (float[3, 2] y, float[3, 2] z) {{
        y = local.Twice<along = 0>(x, x)  z = local.Twice(y, x) }}
    <domain: "local", opset_import: ["" : 21, "local" : 1]> Twice <along: int = 1> (a, b) => (c) {{
        h = local.Once<axis: int = @along>(a)  c = Mul(h, b) }}
    <domain: "local", opset_import: ["" : 21]> Once <axis> (a) => (c) {{ c = Softmax<axis: int = @axis>(a) }}"""

MODELS = {
    "counted loop": (COUNTED, {"n": count(3), "go": YES, "x": X}),
    "loop that breaks": (BREAKING, {"go": YES, "x": X}),
    "loop that never starts": (BREAKING, {"go": NO, "x": X}),
    "loop whose value grows": (GROWING, {"n": count(9), "x": X}),
    "branch in a loop": (NESTED, {"n": count(3), "x": X}),
    "branch that drops an axis": (RANKS, {"x": normal(3, 1)}),
    "branch that keeps it": (RANKS, {"x": X}),
    "scan along axes, in both directions": (SCAN, {"h": normal(3), "x": normal(3, 4)}),
    "scan of opset 8": (opset(8) + BATCHED_SCAN, {"n": count([4, 2]), "h": normal(2, 3), "x": normal(2, 4, 3)}),
    "sequence of unequal pieces": (PIECES, {"x": normal(5, 2)}),
    "fed axes and steps": (FED_AXES, {"x": X, "axes": count([0]), "steps": count([2])}),
    "local functions": (FUNCTIONS, {"x": X}),
}


@engines
@pytest.mark.parametrize(("text", "feeds"), MODELS.values(), ids=MODELS)
def test_values_agree_with_onnxruntime(text, feeds, engine, tmp_path):
    graph = pickle.loads(pickle.dumps(uf.load(path := write_onnx(tmp_path / "a.onnx", text))))
    for got, want in zip(graph.run(feeds, engine=engine).values(), run_in_onnxruntime(path, feeds), strict=True):
        assert_matches(got, want)


@engines
@pytest.mark.parametrize(("text", "feeds"), MODELS.values(), ids=MODELS)
def test_gradients_predict_onnxruntime(text, feeds, engine, tmp_path):
    graph, wanted = uf.load(path := write_onnx(tmp_path / "a.onnx", text)), run_in_onnxruntime(path, feeds)
    cotangents, direction = [normal(*y.shape, seed=1) for y in wanted], normal(*feeds["x"].shape, seed=2)
    ends = [run_in_onnxruntime(path, feeds | {"x": feeds["x"] + step * direction}) for step in (2e-3, -2e-3)]
    slope = sum(np.vdot(a.astype(float) - b, g) for a, b, g in zip(*ends, cotangents, strict=True)) / 4e-3
    gradient = graph.gradients(feeds, graph.outputs, "x", cotangents, engine)["x"]
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=5e-3, abs=1e-3)


@pytest.mark.parametrize(("n", "go"), [(0, True), (-1, True), (3, False)])
def test_a_loop_of_no_iterations_stacks_nothing(n, go, tmp_path):
    got = uf.load(write_onnx(tmp_path / "a.onnx", COUNTED)).run({"n": n, "go": go, "x": X})
    assert_matches(got["y"], X)
    assert got["all"].shape == (0, 3, 2)


def test_a_branch_that_does_not_fit_fails_only_when_it_is_taken(tmp_path):
    graph = uf.load(write_onnx(tmp_path / "a.onnx", GUARDED))
    assert_matches(graph.run({"c": True, "x": X})["y"], X @ X.T)
    with pytest.raises(uf.OpError, match="Reshape"):
        graph.run({"c": False, "x": X})


def test_a_constant_predicate_leaves_no_branch(tmp_path):
    text = """g (float[3, 2] x) => (float[3, 2] y) { c = Constant<value = bool {0}>()
        y = If(c) <then_branch = t () => (r) { r = Tanh(x) }, else_branch = e () => (r) { r = Neg(x) }> }"""
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    assert len(graph.nodes) == 1
    assert_matches(graph.run({"x": X})["y"], -X)


@engines
def test_gradients_follow_the_branch_taken_and_each_round(engine, tmp_path):
    text = """g (float x) => (float y, float cube) <float zero = {0}, float one = {1}, int64 rounds = {3}> {
        c = Greater(x, zero)
        y = If(c) <then_branch = t () => (r) { r = Mul(x, x) }, else_branch = e () => (r) { r = Neg(x) }>
        cube = Loop(rounds, "", one) <body = b (int64 i, bool k, float v) => (bool d, float w) {
            d = Not(k)  w = Mul(v, x) }> }"""
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    assert [graph.gradients({"x": x}, "y", "x", engine=engine)["x"] for x in (3, -2)] == [6, -1]
    assert graph.run({"x": 2}, engine=engine)["cube"] == 8  # a loop that is given no condition ignores the body's
    assert graph.gradients({"x": 2}, "cube", "x", engine=engine)["x"] == 12


def test_weights_inside_branches_can_be_trained(tmp_path):
    text = """g (bool c, float[2] x) => (float[2] y, float[2] z) { y, z = If(c) <
        then_branch = t () => (r, w) <float[2] w = {2, 3}> { r = Mul(x, w) },
        else_branch = e () => (r, s) <float[2] w = {5, 7}> { r = Mul(x, w)  s = Neg(x) }> }"""
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    first, second = graph.unfreeze()
    assert (first.value.tolist(), second.value.tolist()) == ([2, 3], [5, 7])
    gradients = graph.gradients({"c": False, "x": [1, 10]}, "y", [first, second])
    assert [item.tolist() for item in gradients.values()] == [[0, 0], [1, 10]]
    first.value = [4, 5]
    assert [item.tolist() for item in graph.run({"c": True, "x": [1, 10]}).values()] == [[4, 50], [4, 5]]


def test_each_iteration_draws_its_own_numbers(tmp_path):
    text = """g (int64 n, float[8] x) => (float[m, 8] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[8] s) {
            d = Identity(c)  s = RandomUniformLike(x) }> }"""
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    rows = [graph.run({"n": 3, "x": normal(8)})["y"] for _ in range(2)]
    assert len(np.unique(rows)) == 48


def test_an_error_names_the_way_to_the_inner_node(tmp_path):
    text = """g (bool c, float[2] x) => (float[2] y) { [outer] y = If(c) <
        then_branch = t () => (r) { [inner] r = Relu(nowhere) }, else_branch = e () => (r) { r = Neg(x) }> }"""
    with pytest.raises(uf.ModelFileError, match=r"a\.onnx.*'outer'.*'inner'.*'nowhere'"):
        uf.load(write_onnx(tmp_path / "a.onnx", text))


def test_unsupported_ops_are_found_in_branches_and_functions(tmp_path):
    text = f"""{opset(21)} g (bool c, float[2] x) => (float[2] y) {{ y = If(c) <
        then_branch = t () => (r) {{ r = local.Known(x) }}, else_branch = e () => (r) {{ r = local.Odd(x) }}> }}
        <domain: "local", opset_import: ["local" : 1]> Known (a) => (b) {{ b = local.Odder(a) }}
        <domain: "local", opset_import: ["local" : 1]> Unused (a) => (b) {{ b = local.Oddest(a) }}"""
    with pytest.raises(uf.UnsupportedOpError) as caught:
        uf.load(path := write_onnx(tmp_path / "a.onnx", text))
    assert caught.value.ops == ("local.Odd", "local.Odder")
    assert not uf.onnx.is_compatible(onnx.load(path))


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = f"""{opset(21)} g (float[2] x) => (float[2] y) {{ y = local.Again(x) }}
        <domain: "local", opset_import: ["local" : 1]> Again (a) => (b) {{ b = local.Again(a) }}"""
    with pytest.raises(uf.ModelFileError, match="call themselves"):
        uf.load(write_onnx(tmp_path / "a.onnx", text))


def test_statistics_inside_a_branch_are_not_weights(tmp_path):
    text = """g (bool c, float[n, 2] x) => (float[n, 2] y) { y = If(c) <
        then_branch = t () => (r) { r = BatchNormalization(x, scale, bias, mean, variance) },
        else_branch = e () => (r) { r = Neg(x) }> }"""
    stored = {name: np.float32([2, 3]) for name in ("scale", "bias", "mean", "variance")}
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text, **stored))
    assert [weight.name for weight in graph.unfreeze()] == ["scale", "bias"]


def test_a_shape_that_chose_a_branch_cannot_change_silently(tmp_path):
    text = """g (float[1] x) => (float[n] y) { s = Size(x)  one = Constant<value_int = 1>()  c = Equal(s, one)
        y = If(c) <then_branch = t () => (r) { r = Tanh(x) }, else_branch = e () => (r) { r = Neg(x) }> }"""
    with pytest.raises(uf.GraphError, match="decided a node"):
        uf.load(write_onnx(tmp_path / "a.onnx", text)).set_shape("x", ("n",))

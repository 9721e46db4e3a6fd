"""TensorFlow's branches, loops, functions, assertions and variables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unfreeze as uf
from tests.formats.tensorflow.tensorflow_text import (
    BOOL,
    FLOAT,
    INT,
    const,
    frame,
    func,
    function,
    load,
    node,
    placeholder,
    shape,
    stored,
)

ENGINES = pytest.mark.parametrize("engine", ["reference", "compiled"])


@ENGINES
def test_constants_belong_to_the_branch_that_a_control_input_ties_them_to(tmp_path, engine):
    graph = load(
        tmp_path,
        placeholder("p", BOOL),
        node("switch", "Switch", "p", "p"),
        node("no", "Identity", "switch"),
        node("yes", "Identity", "switch:1"),
        stored("ones", "DT_FLOAT", [5], "float_val: 1", "^no"),
        const("ramp", [1.0, 2, 3, 4, 5], "^yes"),
        node("merge", "Merge", "ones", "ramp"),
        node("side", "Identity", "merge:1"),
        const("one", 1.0),
        node("y", "Add", "merge", "one"),
    )
    for flag, want in ((False, [2] * 5), (True, [2, 3, 4, 5, 6])):
        got = graph.run({"p": flag}, engine=engine)
        assert_array_equal(got["y"], want)
        assert got["side"] == flag
    assert_array_equal(graph.gradients({"p": True}, "y", ["ramp", "ones"])["ramp"], np.ones(5))


def test_only_the_branch_that_is_taken_runs_and_branches_nest(tmp_path):
    graph = load(
        tmp_path,
        *(placeholder(name, BOOL) for name in "pq"),
        placeholder("x", FLOAT),
        node("x_p", "Switch", "x", "p"),
        node("q_p", "Switch", "q", "p"),
        node("x_q", "Switch", "x_p:1", "q_p:1"),
        node("square", "Mul", "x_q:1", "x_q:1"),
        node("checked", "CheckNumerics", "x_q", message="x"),
        node("inner", "Merge", "checked", "square"),
        node("double", "Add", "x_p", "x_p"),
        node("y", "Merge", "double", "inner"),
    )
    for p, q, value, slope in ((True, True, 9, 6), (True, False, 3, 1), (False, True, 6, 2)):
        assert graph.run({"p": p, "q": q, "x": 3})["y"] == value
        assert graph.gradients({"p": p, "q": q, "x": 3}, "y", "x")["x"] == slope
    assert graph.run({"p": True, "q": True, "x": np.inf})["y"] == np.inf


def test_a_second_branch_on_one_predicate_may_read_the_first(tmp_path):
    def doubled_if_p(source, name):
        switch = node(f"{name}/s", "Switch", source, "p") + node(f"{name}/d", "Add", f"{name}/s:1", f"{name}/s:1")
        return switch + node(name, "Merge", f"{name}/s", f"{name}/d")

    inputs = placeholder("p", BOOL), placeholder("x", FLOAT)
    graph = load(tmp_path, *inputs, doubled_if_p("x", "a"), doubled_if_p("a", "b"))
    assert [graph.run({"p": p, "x": 1})["b"] for p in (False, True)] == [1, 4]


def test_a_branch_that_the_shapes_do_not_fit_fails_only_when_taken(tmp_path):
    graph = load(
        tmp_path,
        placeholder("p", BOOL),
        placeholder("x", FLOAT, 2),
        const("three", [1.0, 2, 3]),
        node("s", "Switch", "x", "p"),
        node("bad", "Add", "s:1", "three"),
        node("y", "Merge", "s", "bad"),
    )
    assert_array_equal(graph.run({"p": False, "x": [1, 2]})["y"], [1, 2])
    with pytest.raises(uf.OpError, match="Add node 'bad'"):
        graph.run({"p": True, "x": [1, 2]})


def test_a_tensor_that_is_never_merged_exists_only_when_its_branch_is_taken(tmp_path):
    inputs = placeholder("p", BOOL), placeholder("x", FLOAT)
    graph = load(tmp_path, *inputs, node("s", "Switch", "x", "p"), node("y", "Add", "s:1", "s:1"))
    assert graph.run({"p": True, "x": 2}, "y")["y"] == 4
    with pytest.raises(uf.OpError, match="branch that is taken"):
        graph.run({"p": False, "x": 2}, "y")


def counting(name, limit, variables, invariants=(), zero="zero"):
    """A frame whose variable `i` counts up to `limit`."""
    return (
        frame(name, {"i": (zero, f"{name}/i+1"), **variables}, f"{name}/less", [("n", limit), *invariants])
        + node(f"{name}/less", "Less", f"{name}/i", f"{name}/n")
        + const(f"{name}/one", 1, f"^{name}/i/now")
        + node(f"{name}/i+1", "Add", f"{name}/i/now", f"{name}/one")
    )


@ENGINES
def test_nested_frames_have_gradients(tmp_path, engine):
    graph = load(
        tmp_path,
        placeholder("n", INT),
        placeholder("x", FLOAT, 2),
        const("w", [2.0, 0.5]),
        const("zero", 0),
        counting("outer", "n", {"v": ("x", "inner/v/last")}, [("w", "w")]),
        const("start", 0, "^outer/i/now"),
        counting("inner", "outer/i/now", {"v": ("outer/v/now", "scaled")}, [("w", "outer/w")], zero="start"),
        node("scaled", "Mul", "inner/v/now", "inner/w"),
        node("y", "Identity", "outer/v/last"),
    )
    feeds, w = {"n": 4, "x": [1, 3]}, np.array([2, 0.5])
    assert [item.name for item in graph.outputs] == ["y"]
    assert_allclose(graph.run(feeds, engine=engine)["y"], [1, 3] * w**6)
    assert_allclose(graph.gradients(feeds, "y", "w:0", engine=engine)["w:0"], [6, 18] * w**5)
    assert graph.run(feeds, "outer/i/last")["outer/i/last"] == 4
    assert [item.name for item in graph.unfreeze()] == ["w"]


@ENGINES
def test_tensor_arrays_carry_a_running_product(tmp_path, engine):
    graph = load(
        tmp_path,
        placeholder("x", FLOAT, 3, 2),
        const("zero", 0),
        const("n", 3),
        const("rows", [0, 1, 2]),
        const("ones", [1.0, 1.0]),
        node("in", "TensorArrayV3", "n", dtype=FLOAT),
        node("out", "TensorArrayV3", "n", dtype=FLOAT),
        node("filled", "TensorArrayScatterV3", "in", "rows", "x", "in:1"),
        counting(
            "loop",
            "n",
            {"v": ("ones", "product"), "flow": ("out:1", "write")},
            [("in", "in"), ("filled", "filled"), ("out", "out")],
        ),
        node("read", "TensorArrayReadV3", "loop/in", "loop/i/now", "loop/filled", dtype=FLOAT),
        node("product", "Mul", "loop/v/now", "read"),
        node("write", "TensorArrayWriteV3", "loop/out", "loop/i/now", "product", "loop/flow/now"),
        node("y", "TensorArrayGatherV3", "out", "rows", "loop/flow/last", dtype=FLOAT),
    )
    x = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    assert_allclose(graph.run({"x": x}, engine=engine)["y"], x.cumprod(0))
    want = x.cumprod(0)[::-1].cumsum(0)[::-1] / x
    assert_allclose(graph.gradients({"x": x}, "y", "x", engine=engine)["x"], want)


def test_a_tensor_array_gives_zeros_where_unwritten_and_does_not_grow_unasked(tmp_path):
    graph = load(
        tmp_path,
        placeholder("i", INT),
        const("n", 2),
        const("rows", [0, 1]),
        const("row", [1.0, 2.0]),
        node("array", "TensorArrayV3", "n", dtype=FLOAT),
        node("write", "TensorArrayWriteV3", "array", "i", "row", "array:1"),
        node("y", "TensorArrayGatherV3", "array", "rows", "write", dtype=FLOAT),
    )
    assert_array_equal(graph.run({"i": 1})["y"], [[0, 0], [1, 2]])
    with pytest.raises(uf.OpError, match="inside the TensorArray"):
        graph.run({"i": 2})


def counting_while(name, limit, inputs, results, *body):
    """A functional loop. Its body's arguments are `i`, `n`, and `a`, `b`, ... for `inputs`."""
    arguments = ["i", "n", *"abcd"[: len(inputs)]]
    step = const("one", 1), node("next", "AddV2", "i", "one:output:0")
    controls = ["assign"] if any('name: "assign"' in part for part in body) else []
    return (
        const("zero", 0),
        node(name, "While", "zero", limit, *inputs, cond=func("goes_on"), body=func("step")),
        function("goes_on", arguments, ["less:z:0"], node("less", "Less", "i", "n")),
        function("step", arguments, ["next:z:0", "n", *results], *step, *body, controls=controls),
    )


@ENGINES
def test_a_functional_loop_fills_a_list(tmp_path, engine):
    graph = load(
        tmp_path,
        placeholder("x", FLOAT),
        placeholder("n", INT),
        const("scalar", np.zeros(0, np.int32)),
        node("list", "TensorListReserve", "scalar", "n", element_dtype=FLOAT),
        *counting_while(
            "loop",
            "n",
            ["list", "x", "x"],
            ["set:output_handle:0", "power:z:0", "c"],
            node("set", "TensorListSetItem", "a", "i", "b", element_dtype=FLOAT),
            node("power", "Mul", "b", "c"),
        ),
        node("y", "TensorListStack", "loop:2", "scalar", element_dtype=FLOAT),
    )
    assert_array_equal(graph.run({"x": 2, "n": 3}, engine=engine)["y"], [2, 4, 8])
    assert graph.gradients({"x": 2, "n": 3}, "y", "x", engine=engine)["x"] == 1 + 4 + 12
    assert graph.run({"x": 2, "n": 0}, engine=engine)["y"].shape == (0,)


def test_each_iteration_draws_other_numbers(tmp_path):
    graph = load(
        tmp_path,
        const("n", 4),
        const("scalar", np.zeros(0, np.int32)),
        node("list", "EmptyTensorList", "scalar", "n", element_dtype=FLOAT),
        *counting_while(
            "loop",
            "n",
            ["list", "scalar"],
            ["push:output_handle:0", "b"],
            node("draw", "RandomUniform", "b", dtype=FLOAT, seed=1, seed2=2),
            node("push", "TensorListPushBack", "a", "draw:output:0", element_dtype=FLOAT),
        ),
        node("y", "TensorListStack", "loop:2", "scalar", element_dtype=FLOAT),
    )
    assert len({*graph.run()["y"].tolist(), *graph.run()["y"].tolist()}) == 8


FUNCTIONS = (
    function("square", ["x"], ["y:z:0"], node("y", "Mul", "x", "x")),
    function("shift", ["x"], ["y:z:0"], const("by", [10.0]), node("y", "AddV2", "x", "by:output:0")),
    function("same", ["x"], ["x"]),
)


def test_if_and_case(tmp_path):
    graph = load(
        tmp_path,
        placeholder("k", INT),
        placeholder("x", FLOAT, 1),
        node("if", "StatelessIf", "k", "x", then_branch=func("square"), else_branch=func("shift")),
        node("case", "Case", "k", "x", branches=[func("same"), func("square"), func("shift")]),
        *FUNCTIONS,
    )
    got = [graph.run({"k": k, "x": [3]}) for k in (0, 1, 2, -1)]
    assert [item["if"][0] for item in got] == [13, 9, 9, 9]
    assert [item["case"][0] for item in got] == [3, 9, 13, 13]
    assert graph.gradients({"k": 1, "x": [3]}, "case", "x")["x"] == 6


def test_calls_are_written_out_under_their_own_names_and_share_weights(tmp_path):
    calls = node("a", "PartitionedCall", "x", f=func("shift")), node("b", "shift", "a")
    graph = load(tmp_path, placeholder("x", FLOAT, 1), *calls, *FUNCTIONS)
    assert graph.run({"x": [1]}, ["a/y", "b"]) == {"a/y": 11, "b": 21}
    assert graph.gradients({"x": [1]}, "b", "a/by")["a/by"] == 2


def test_a_function_that_calls_itself_is_refused(tmp_path):
    with pytest.raises(uf.UnsupportedOpError, match="call themselves"):
        load(tmp_path, const("x", 1), node("y", "f", "x"), function("f", ["x"], ["y:out0:0"], node("y", "f", "x")))


ASSERTION = const("text", "must hold"), node("assert", "Assert", "p", "text", summarize=3)
GUARDED_ASSERTION = (
    node("s", "Switch", "p", "p"),
    const("text", "must hold"),
    node("fail", "Assert", "s", "text"),
    node("failed", "Identity", "s", "^fail"),
    node("assert", "Merge", "failed", "s:1"),
)
CALLED_ASSERTION = (
    node("assert", "StatefulPartitionedCall", "p", f=func("f")),
    function("f", ["p"], [], const("text", "must hold"), node("a", "Assert", "p", "text:output:0"), controls=["a"]),
)


@ENGINES
@pytest.mark.parametrize("assertion", [ASSERTION, GUARDED_ASSERTION, CALLED_ASSERTION], ids=["plain", "cond", "call"])
def test_an_assertion_stops_just_what_waits_for_it(tmp_path, assertion, engine):
    graph = load(
        tmp_path,
        placeholder("p", BOOL),
        placeholder("x", FLOAT),
        *assertion,
        node("group", "NoOp", "^assert"),
        const("one", 1.0, "^group"),
        node("y", "Add", "x", "one"),
        node("free", "Add", "x", "x"),
    )
    assert graph.run({"p": True, "x": 1}, "y", engine)["y"] == 2
    assert graph.gradients({"p": True, "x": 1}, "y", "x", engine=engine)["x"] == 1
    assert graph.run({"x": 1}, "free", engine)["free"] == 2
    with pytest.raises(uf.OpError, match="must hold"):
        graph.run({"p": False, "x": 1}, "y", engine)


def test_a_read_sees_the_assignments_that_it_depends_on(tmp_path):
    graph = load(
        tmp_path,
        node("v", "VariableV2", dtype=FLOAT, shape=shape(2)),
        const("first", [1.0, 2.0]),
        node("v/Assign", "Assign", "v", "first", validate_shape=True),
        node("add", "AssignAdd", "v", "first"),
        node("before", "Identity", "v"),
        node("after", "Mul", "v", "v", "^add"),
    )
    for _ in range(2):
        got = graph.run(outputs=["before", "add", "after"])
        assert [item.tolist() for item in got.values()] == [[1, 2], [2, 4], [4, 16]]


def test_assignments_leave_loops_and_branches(tmp_path):
    add = node("assign", "AssignAddVariableOp", "a", "b")
    graph = load(
        tmp_path,
        placeholder("n", INT),
        placeholder("x", FLOAT),
        node("v", "VarHandleOp", dtype=FLOAT, shape=shape()),
        *counting_while("loop", "n", ["v", "x"], ["a", "b"], add),
        node("if", "If", "n", "v", "x", "^loop", then_branch=func("add"), else_branch=func("skip")),
        node("y", "ReadVariableOp", "v", "^if", dtype=FLOAT),
        function("add", ["a", "b"], [], add, controls=["assign"]),
        function("skip", ["a", "b"], []),
    )
    assert graph["v"].kind == "placeholder"  # the file holds no value for it
    assert [graph.run({"v": 100, "x": 2, "n": n})["y"] for n in (0, 3)] == [100, 108]
    assert graph.gradients({"v": 100, "x": 2, "n": 3}, "y", "x")["x"] == 4


def test_a_long_chain_needs_no_recursion(tmp_path):
    chain = [node(f"n{place + 1}", "Identity", f"n{place}") for place in range(1500)]
    assert load(tmp_path, *reversed(chain), placeholder("n0", INT)).run({"n0": 7}, engine="reference")["n1500"] == 7


def test_a_switch_by_index_and_a_merge_that_waits_for_either_side(tmp_path):
    graph = load(
        tmp_path,
        placeholder("k", INT),
        placeholder("x", FLOAT),
        node("s", "_SwitchN", "x", "k", num_outs=3),
        node("double", "Add", "s:1", "s:1"),
        node("square", "Mul", "s:2", "s:2"),
        node("y", "Merge", "s", "double", "square", "^double", "^square"),
    )
    assert [graph.run({"k": k, "x": 5})["y"] for k in (0, 1, 2, 9)] == [5, 10, 25, 25]


def test_a_branch_hands_an_optional_value_to_a_later_one(tmp_path):
    graph = load(
        tmp_path,
        placeholder("p", BOOL),
        placeholder("x", FLOAT, 2),
        node("kept", "If", "p", "x", then_branch=func("keep"), else_branch=func("none")),
        node("y", "If", "p", "x", "kept", then_branch=func("use"), else_branch=func("first")),
        function("keep", ["x"], ["o:optional:0"], node("o", "OptionalFromValue", "x")),
        function("none", ["x"], ["o:optional:0"], node("o", "OptionalNone")),
        function(
            "use", ["x", "o"], ["y:z:0"], node("v", "OptionalGetValue", "o"), node("y", "Mul", "x", "v:components:0")
        ),
        function("first", ["x", "o"], ["x"]),
    )
    assert [graph.run({"p": p, "x": [2, 3]})["y"].tolist() for p in (False, True)] == [[2, 3], [4, 9]]


def test_a_loop_that_reads_what_it_wrote_has_gradients_and_leaves_zeros(tmp_path):
    w = np.array([[1, 2], [0, 1]], np.float32)
    graph = load(
        tmp_path,
        placeholder("x", FLOAT, None, 2),
        const("w", w),
        const("n", 2),
        const("four", 4),
        const("any", -1),
        node("list", "TensorListReserve", "any", "four", element_dtype=FLOAT),
        node("first", "TensorListSetItem", "list", "zero", "x"),
        *counting_while(
            "loop",
            "n",
            ["first", "w", "any"],
            ["set:output_handle:0", "b", "c"],
            node("get", "TensorListGetItem", "a", "i", "c"),
            node("product", "MatMul", "get:item:0", "b"),
            node("set", "TensorListSetItem", "a", "next:z:0", "product:product:0"),
        ),
        node("y", "TensorListStack", "loop:2", "any"),
    )
    x = np.array([[1, 1]], np.float32)
    assert_array_equal(graph.run({"x": x})["y"], [x, x @ w, x @ w @ w, 0 * x])
    assert_array_equal(graph.gradients({"x": x}, "y", "x")["x"], [(np.eye(2) + w + w @ w).sum(1)])


def test_the_other_list_ops(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    graph = load(
        tmp_path,
        placeholder("x", FLOAT, 3, 2),
        const("any", -1),
        const("two", 2),
        const("order", [2, 0, 1]),
        const("lengths", np.array([1, 2])),
        node("rows", "TensorListScatterV2", "x", "order", "any", "any", element_dtype=FLOAT),
        node("pop", "TensorListPopBack", "rows", "any"),
        node("twice", "TensorListConcatLists", "pop", "rows"),
        node("length", "TensorListLength", "twice"),
        node("gathered", "TensorListGather", "twice", "order", "any"),
        node("short", "TensorListResize", "rows", "two"),
        node("flat", "TensorListConcat", "short"),
        node("pieces", "TensorListSplit", "x", "any", "lengths"),
        node("whole", "TensorListConcatV2", "pieces", "any", "lengths"),
    )
    got = graph.run({"x": x}, ["pop:1", "length", "gathered", "flat", "whole", "whole:1"])
    for value, want in zip(got.values(), [x[0], 5, x[[1, 1, 2]], x[1:].ravel(), x, [1, 2]], strict=True):
        assert_array_equal(value, want)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("a", "Identity", "b"), node("b", "Identity", "a")], "depends on itself"),
        ([node("a", "Exit", "x")], "inside a loop"),
        ([node("a", "Enter", "x", frame_name="f"), node("b", "Exit", "a")], "one condition"),
        ([node("a", "Switch", "x")], "number of inputs"),
    ],
)
def test_malformed_control_flow_is_explained(tmp_path, nodes, message):
    with pytest.raises(uf.ModelFileError, match=message):
        load(tmp_path, const("x", 1), *nodes)


def test_a_default_predicate_can_be_fed_through_many_branches_in_a_row(tmp_path):
    parts = [
        const("no", False),
        node("p", "PlaceholderWithDefault", "no", shape=shape()),
        const("m0", 0),
        const("one", 1),
    ]
    for place in range(150):
        parts += [
            node(f"s{place}", "Switch", f"m{place}", "p"),
            node(f"a{place}", "Add", f"s{place}:1", "one"),
            node(f"m{place + 1}", "Merge", f"s{place}", f"a{place}"),
        ]
    graph = load(tmp_path, *reversed(parts))
    assert [graph.run(feeds, engine="reference")["m150"] for feeds in ({}, {"p": True})] == [0, 150]

"""The answers of type rules are remembered, which must never make two unknown sizes one."""

import numpy as np

import unfreeze as uf
from unfreeze import ops
from unfreeze.core.op import remembering_types
from unfreeze.core.variable import sizes_of


def test_each_result_of_unknown_size_has_a_size_of_its_own():
    graph = uf.Graph()
    with remembering_types():
        first, second = (ops.argwhere(graph.placeholder(name, "bool", (4,))) for name in "ab")
    assert sizes_of(first)[0] != sizes_of(second)[0]
    counts = ops.stack([ops.size(first, 0), ops.size(second, 0)])
    for engine in ("reference", "compiled"):
        got = graph.run({"a": np.arange(4) < 1, "b": np.arange(4) < 3}, counts, engine)
        assert got[counts.name].tolist() == [1, 3]


@remembering_types()
def test_a_second_plan_gets_the_guards_that_the_first_did():
    for _ in range(2):
        graph = uf.Graph()
        total = graph.placeholder("a", "float32", ("n",)) + graph.placeholder("b", "float32", ("m",))
        for b, want in (([1, 2], [11, 22]), ([1], [11, 21])):
            assert graph.run({"a": [10, 20], "b": b}, total, "compiled")[total.name].tolist() == want

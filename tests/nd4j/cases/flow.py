import numpy as np

from tests.nd4j.cases import case
from tests.ops.samples import f32, floats

a, b, rows = floats(2), floats(2), floats(3, 2)
for name in ("enter", "exit", "loop_cond", "next_iteration"):
    case(name, [a], a)


def only_the_second_is_live(results):
    assert results[0] is None
    np.testing.assert_array_equal(results[1], a)


def has_two_empty_slots(results):
    assert results == [[None, None]]


case("Switch", [a, np.array(True)], only_the_second_is_live)
case("merge", [None, b], b)
case("While", [lambda x: x[0] < 9, lambda x: x * 2, f32([1, 3])], f32([16, 48]))
case("create_list", [], has_two_empty_slots, i_args=[2])
case("clone_list", [[a, b]], ([a, b],))
case("read_list", [[a, b]], b, i_args=[1])
case("write_list", [[a], np.array(1), b], ([a, b],))
case("size_list", [[a, b]], np.int32(2))
case("stack_list", [[a, b]], np.stack([a, b]))
case("unstack_list", [[], rows], (list(rows),))
case("gather_list", [[a, b], np.array([1, 1, 0])], np.stack([b, b, a]))
case("scatter_list", [[], np.array([2, 0, 1]), rows], ([rows[1], rows[2], rows[0]],))
case("split_list", [[], rows, np.array([1, 2])], ([rows[:1], rows[1:]],))

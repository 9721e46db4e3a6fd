"""The size algebra against Python's integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from unfreeze.core import sizes

NAMES = "abc"
FUNCTIONS = {
    "add": (operator.add, operator.add),
    "subtract": (operator.sub, operator.sub),
    "multiply": (operator.mul, operator.mul),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
    "divide": (operator.floordiv, operator.floordiv),
    "mod": (operator.mod, operator.mod),
}
leaves = st.integers(-4, 9) | st.sampled_from(NAMES)
divisors = st.integers(1, 8) | st.tuples(st.just("add"), st.sampled_from(NAMES), st.integers(1, 3))
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(["add", "subtract", "multiply", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["divide", "mod"]), inner, divisors)
    ),
    max_leaves=10,
)


def evaluate(tree, values, side):
    if isinstance(tree, tuple):
        return FUNCTIONS[tree[0]][side](*(evaluate(branch, values, side) for branch in tree[1:]))
    return values.get(tree, tree)


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(trees, st.tuples(*[st.integers(0, 12)] * 3))
def test_simplification_keeps_the_value_and_proofs_are_sound(tree, numbers):
    symbolic = evaluate(tree, {name: sizes.symbol(name) for name in NAMES}, 0)
    want = evaluate(tree, dict(zip(NAMES, numbers, strict=True)), 1)
    assert sizes.substitute(symbolic, dict(zip(map(sizes.Symbol, NAMES), numbers, strict=True))) == want
    assert want >= 0 or not sizes.is_nonnegative(symbolic)


def test_what_shapes_need_cancels():
    n, m = sizes.symbol("n"), sizes.symbol("m")
    assert (n * (m + 1) * 384) // (32 * (m + 1)) == 12 * n
    assert n // m * m + n % m == n
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert sizes.broadcast_of([n, sizes.minimum(n, 512)]) == n

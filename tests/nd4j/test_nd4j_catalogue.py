"""Every ND4J name, called on arrays and on variables."""

import numpy as np
import pytest

import unfreeze as uf
from tests.nd4j.cases import CASES
from tests.support.helpers import assert_matches
from unfreeze.formats.samediff import catalogue
from unfreeze.nd4j import DynamicCustomOp

every_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])


def test_every_name_has_a_case():
    called = {catalogue.find(case.name).name for case in CASES}
    assert {entry.name for entry in catalogue.entries()} - called == {"get_seed", "set_seed"}  # see the next test
    assert len({entry.name for entry in catalogue.entries() if entry.tier == 1}) == 396


def test_set_seed_makes_the_draws_of_later_calls_repeat():
    draw = DynamicCustomOp("random_normal", [np.array([9])])
    DynamicCustomOp("set_seed", i_args=[7]).execute()
    first, second = draw.execute()[0], draw.execute()[0]
    DynamicCustomOp("set_seed", [np.array(7)]).execute()
    DynamicCustomOp("set_seed", i_args=[8]).validate(), draw.validate()
    assert DynamicCustomOp("get_seed").execute() == [7]
    assert draw.execute()[0].tolist() == first.tolist() != second.tolist()
    with pytest.raises(uf.OpError, match="no global generator"):
        DynamicCustomOp("set_seed", [uf.Graph().constant("seed", np.array(7))]).execute()


def assert_expected(results, case):
    if callable(case.expected):
        case.expected(results)
        return
    expected = case.expected if isinstance(case.expected, tuple) else (case.expected,)
    assert len(results) == len(expected)
    for got, want in zip(results, expected, strict=True):
        for pair in zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]:
            assert_matches(*pair, case.tolerance)


@every_case
def test_on_arrays(case):
    call = DynamicCustomOp(case.name, case.inputs, **case.options)
    shapes, dtypes, results = call.output_shapes(), call.output_dtypes(), call.execute()
    assert_expected(results, case)
    for result, shape, dtype in zip(results, shapes, dtypes, strict=True):
        if isinstance(result, np.ndarray):
            assert result.dtype == dtype
            assert shape is None or all(
                size in (None, actual) for size, actual in zip(shape, result.shape, strict=True)
            )


@every_case
def test_on_variables(case):
    """Float tensors are fed. Integers and scalars stay constants, as they may be axes, shapes or settings."""
    graph, feeds, inputs = uf.Graph(), {}, []
    for number, item in enumerate(case.inputs):
        if isinstance(item, np.ndarray) and item.dtype.kind == "f" and item.ndim:
            feeds[f"x{number}"] = item
            inputs.append(graph.placeholder(f"x{number}", item.dtype, item.shape))
        else:
            inputs.append(graph.constant(f"x{number}", item) if isinstance(item, np.ndarray) else item)
    results = DynamicCustomOp(case.name, inputs, **case.options).execute()
    if any(isinstance(item, uf.Variable) for item in inputs):
        values = graph.run(feeds, results)
        results = [values[result.name] for result in results]
    assert_expected(results, case)

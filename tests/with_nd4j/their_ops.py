"""`DynamicCustomOp` gives the values, dtypes and shapes that ND4J's does."""

import numpy as np
import pytest

from tests.nd4j.cases import CASES
from tests.support.helpers import assert_matches
from tests.support.nd4j_driver import JAVA_NAMES
from tests.with_nd4j.differences import each
from unfreeze.formats.samediff import catalogue
from unfreeze.nd4j import DynamicCustomOp


def is_comparable(case):
    """Java calls only custom ops by name, and only on arrays. Draws have no one result."""
    is_custom = not catalogue.find(case.name, case.options.get("legacy", False)).is_legacy
    on_arrays = all(isinstance(item, np.ndarray | np.generic) for item in case.inputs)
    return is_custom and on_arrays and not (callable(case.expected) or case.name.endswith("_list"))


@pytest.mark.parametrize("case", each("ops", [(case.name, case) for case in CASES if is_comparable(case)]))
def test_op(case, nd4j):
    call = DynamicCustomOp(case.name, case.inputs, **case.options)
    arguments = {key: np.array(getattr(call, key)).tolist() for key in ("i_args", "t_args", "b_args")}
    d_args = [JAVA_NAMES[np.dtype(dtype)] for dtype in call.d_args]
    wanted = nd4j.ask("op", name=call.name, inputs=case.inputs, d_args=d_args, **arguments)
    for got, want in zip(call.execute(), wanted, strict=True):
        assert_matches(got, want, case.tolerance or (1e-4 if want.dtype == np.float32 else None))

"""Files, results and gradients of ND4J 1.0.0-M2.1, as tools/samediff/record.py recorded them."""

import numpy as np
import pytest

import unfreeze as uf
from tests import ROOT
from tests.support.helpers import assert_matches

with np.load(ROOT / "tests" / "data" / "nd4j_recorded.npz") as _archive:
    RECORDED = dict(_archive)


def recorded(prefix):
    return {key.removeprefix(prefix): array for key, array in RECORDED.items() if key.startswith(prefix)}


@pytest.mark.parametrize("method", [key.removesuffix(" file") for key in RECORDED if key.endswith(" file")])
def test_a_file_of_nd4j_gives_its_results_and_gradients(method, tmp_path):
    RECORDED[f"{method} file"].tofile(tmp_path / "theirs.fb")
    graph = uf.load(tmp_path / "theirs.fb")
    results, gradients = recorded(f"{method} result "), recorded(f"{method} gradient ")
    assert results
    assert gradients
    got = graph.run({}, list(results), "reference") | graph.gradients({}, "loss", list(gradients), engine="reference")
    for name, want in (results | gradients).items():
        assert_matches(got[name], want, 1e-3)

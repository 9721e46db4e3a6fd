import numpy as np

import unfreeze as uf
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.formats.samediff import records


def test_a_rewritten_file_takes_the_sizes_that_nd4j_never_checked(tmp_path, monkeypatch):
    graph, path = uf.Graph(), tmp_path / "model.fb"
    ops.mean(graph.placeholder("x", "float32", (3, 4)), 0).rename("mean")
    graph.save(path)
    with monkeypatch.context() as patch:
        patch.setattr(records, "OWN_KEY", "absent")  # as if ND4J had written it
        graph = uf.load(path)
    ops.reshape(graph["x"], [ops.size(graph["x"])]).rename("flat")
    for _ in range(2):
        graph.save(path, ["mean", "flat"])
        graph = uf.load(path)
    assert graph["x"].shape == (3, 4)
    graph.set_shape("x", (None, 4))
    got = graph.run({"x": (x := normal(5, 4))})
    assert_matches(got["mean"], x.mean(0))
    assert np.array_equal(got["flat"], x.ravel())

import pytest

import unfreeze as uf
from tests.formats.samediff.list_programs import PROGRAMS
from tests.support.helpers import assert_matches
from unfreeze import ops


@pytest.mark.parametrize("program", PROGRAMS)
def test_lists_are_written_as_tensors(program, tmp_path):
    graph, feeds, want = program()
    graph.save(tmp_path / "lists.fb", ["y"])
    assert_matches(uf.load(tmp_path / "lists.fb").run(feeds)["y"], want)


def test_a_list_cannot_be_an_output(tmp_path):
    graph = uf.Graph()
    rows = ops.list_unstack(graph.placeholder("x", "float32", (2, 3)))
    with pytest.raises(uf.UnsupportedOpError, match="a tensor list as an output"):
        graph.save(tmp_path / "lists.fb", [rows])

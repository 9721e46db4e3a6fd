import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import unfreeze as uf
from tests.pictures.test_pictures import AWKWARD, SHOWN, Parsed
from unfreeze import ops, pictures
from unfreeze.pictures import layout

SVG = "{http://www.w3.org/2000/svg}"


def boxes(diagram):
    """The lines of text in each box, those in bodies included. Parsing is as strict as a browser's."""
    groups = ElementTree.fromstring(diagram.svg.encode()).iter(SVG + "g")
    return [
        ["".join(text.itertext()) for text in group.findall(SVG + "text")]
        for group in groups
        if group.find(SVG + "title") is not None
    ]


def titles(diagram):
    return [box[0] for box in boxes(diagram)]


def network():
    graph = uf.Graph()
    hidden = graph.placeholder("x", "float32", ("batch", 4))
    for number in range(3):
        with graph.scope(f"layer.{number}"):
            weights = ops.transpose(graph.parameter("w", np.eye(4, dtype=np.float32)))
            hidden = (hidden + ops.relu(hidden @ weights).rename("inner")).rename("out")
    ops.reshape(hidden, (ops.size(hidden, 0), 2, 2)).rename("y")
    return graph


def test_a_box_has_the_op_the_type_the_name_and_the_weights():
    found = boxes(pictures.graph(network()))
    assert found[0] == ["input", "float32 (batch, 4)", "x"]
    assert found[1] == ["matmul", "float32 (batch, 4)", "layer.0/matmul", "y: float32 (4, 4) ●"]
    assert found[-2:] == [["reshape", "float32 (batch, 2, 2)", "y", "shape: [batch, 2, 2]"], ["output"]]
    assert len(found) == 12
    assert len(boxes(pictures.graph(network(), details=True))) == len(network().nodes) + 2


@pytest.mark.parametrize(
    ("patterns", "options", "want"),
    [
        (["layer.1.*"], {}, "from matmul relu add to"),
        (["layer.1/inner", "y"], {}, "from relu from reshape output to"),
        (["layer.[01].w"], {}, "input matmul relu add matmul to to"),
        (["*.transpose"], {}, "transpose transpose transpose to to to"),
        ([], {"inputs": "layer.0/out", "outputs": "layer.1/inner"}, "from matmul relu to"),
        ([], {"inputs": "layer.2/inner"}, "from from add reshape output"),
        ([], {"outputs": "layer.0/inner"}, "input matmul relu to"),
        ([], {"around": "layer.1/inner", "radius": 1}, "from relu from add to"),
        ([], {"around": "layer.1/w", "radius": 2}, "parameter transpose from matmul to"),
        ([], {"around": "x", "radius": 0}, "input to"),
    ],
)
def test_parts(patterns, options, want):
    assert titles(pictures.graph(network(), *patterns, **options)) == want.split()


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (["decoder.*"], {}, "matches no node; their paths include"),
        ([], {"inputs": "layer.2/out", "outputs": "layer.0/out", "radius": 1}, "no node meets"),
        ([], {"around": "z"}, "no variable named"),
        ([], {"around": "x", "radius": -1}, "radius"),
    ],
)
def test_a_part_that_is_not_there_is_refused(patterns, options, message):
    with pytest.raises(uf.GraphError, match=message):
        pictures.graph(network(), *patterns, **options)


def test_bodies_are_drawn_inside_their_nodes():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ())
    ops.while_loop(lambda y: y < 9, lambda y: ops.cond(y > x, lambda: ops.exp(y), lambda: -x), x)
    assert {"while_loop", "less", "cond", "exp", "negative", "input 1", "result 1"} <= set(
        titles(pictures.graph(graph))
    )


def test_a_variable_from_far_above_is_named_instead_of_wired():
    graph = uf.Graph()
    x = y = graph.placeholder("x", "float32", ())
    for _ in range(40):
        y = ops.sin(y)
    (y - x).rename("difference")
    assert boxes(pictures.graph(graph))[-2] == ["subtract", "float32 ()", "difference", "y ← x"]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_overlaps_and_every_line_runs_down_row_by_row(seed):
    random = np.random.default_rng(seed)
    links = [
        layout.Link(int(source), int(random.integers(2)), target)
        for target in range(1, 50)
        for source in random.integers(max(0, target - 2 * seed - 1), target, random.integers(4))
    ]
    places = [layout.Place(row, *random.uniform(20, 200, 2)) for row in layout.rows_of(50, links)]
    routes, width, height = layout.arrange(places, links)
    for link, route in zip(links, routes, strict=True):
        for upper, lower in itertools.pairwise([places[link.source], *route, places[link.target]]):
            assert (lower.row, lower.y > upper.floor) == (upper.row + 1, True)
    for a, b in itertools.combinations({*places, *itertools.chain(*routes)}, 2):
        assert a.row != b.row or abs(a.x - b.x) > (a.width + b.width) / 2
    assert all(-1e-6 <= box.x - box.width / 2 <= width - box.width + 1e-6 and box.floor <= height for box in places)


def test_a_chain_of_residual_blocks_is_straight():
    groups = ElementTree.fromstring(pictures.graph(network()).svg).findall(f"{SVG}g/{SVG}g")
    middles = [
        int(re.search(r"\d+", g.get("transform"))[0]) + int(g.find(SVG + "rect").get("width")) / 2 for g in groups
    ]
    assert np.ptp(middles) <= 1


@pytest.mark.parametrize(("name", "shown"), list(zip(AWKWARD, SHOWN, strict=True)), ids=range(len(SHOWN)))
def test_names_stay_text(name, shown, tmp_path):
    def markups(name):
        graph = uf.Graph()
        x, words = graph.placeholder(name, "float32", ("n",)), graph.constant("words", ["<i>", name[:5]])
        with graph.scope(name):
            ops.cond(ops.sum(x) > 0, lambda: -x, lambda: x)
            ops.regex_full_match(words, re.escape(name[:5]))
        diagram = pictures.graph(graph)
        diagram.save(tmp_path / "graph.svg")
        assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag == SVG + "svg"
        return [Parsed(item._repr_html_()) for item in (diagram, graph, x, words)]

    for awkward, plain in zip(markups(name), markups("plain"), strict=True):
        kinds = [{(tag, *attributes) for tag, attributes in item.tags} for item in (awkward, plain)]
        assert kinds[0] == kinds[1]
        assert (shown in awkward.texts) == ("plain" in plain.texts)


def test_a_notebook_shows_types_values_and_a_diagram():
    graph = network()
    assert {"float32 (batch, 2, 2)", "layer.2/inner", "Diagram"} <= set(Parsed(graph._repr_html_()).texts)
    assert {"mean", "0.25"} <= set(Parsed(graph["layer.0/w"]._repr_html_()).texts)
    gone = graph["y"]
    graph.prune("layer.0/out")
    assert gone._repr_html_() is None
    assert "0 nodes" in uf.Graph()._repr_html_()
    assert boxes(pictures.graph(uf.Graph())) == []
    assert "[21 42]" in (uf.Graph(eager=True).constant("c", [1, 2]) * 21)._repr_html_()


def test_what_a_notebook_shows_stays_small():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ())
    for _ in range(5000):
        last = ops.sin(x)
    assert all(len(item._repr_html_()) < 30_000 for item in (graph, x, last))


def test_names_stay_text_in_a_terminal():
    graph = uf.Graph()
    x = graph.placeholder(AWKWARD[3], "float32", ("n\x1b[2J",))
    with graph.scope("\x1b[2J"):
        ops.sin(x)
    with uf.profile() as profile:
        graph.run({x: [1]}, engine="reference")
    assert SHOWN[3] in graph.summary()
    assert all(text.replace("\n", "").isprintable() for text in (graph.summary(), repr(x), repr(graph), str(profile)))

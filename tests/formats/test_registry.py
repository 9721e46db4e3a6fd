"""A format needs a record and one line in the registry, and nothing else."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

import unfreeze as uf
from unfreeze.api.graph import data_of
from unfreeze.core.origin import Origin
from unfreeze.formats import registry
from unfreeze.formats.format import Format, Outline, starts


@dataclass(frozen=True, eq=False)
class LineOrigin(Origin):
    format = "line"

    content: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    stored: dict = field(default_factory=dict)


def read(path, signature="slope"):
    content = path.read_bytes()
    graph = uf.Graph()
    slope = graph.parameter("slope", np.float32(json.loads(content[4:])[signature]))
    graph.outputs = [(graph.placeholder("x", shape=(None,), dtype="float32") * slope).rename("y")]
    data_of(graph).origin = LineOrigin(np.frombuffer(content, np.uint8), {slope: signature})
    return data_of(graph)


def write(graph, outputs, path):
    changed = {key: float(variable.value) for variable, key in graph.origin.stored.items()}
    path.write_text("LINE" + json.dumps(json.loads(graph.origin.content.tobytes()[4:]) | changed))


LINE = Format(
    name="line",
    title="a line",
    sniff=starts(b"LINE"),
    read=read,
    outline=lambda path, signature=None: Outline("Line", ops=Counter(["Scale"])),
    read_options=("signature",),
    write=write,
    extensions=(".line",),
    origin=LineOrigin.restored,
)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.bin").write_text('LINE{"slope": 2, "steep": 9, "author": "kept"}')
    registry.FORMATS.insert(0, LINE)
    yield path
    if LINE in registry.FORMATS:
        registry.FORMATS.remove(LINE)


def test_it_is_found_by_content_and_gets_its_options(path):
    assert uf.load(path).run({"x": [1, 3]})["y"].tolist() == [2, 6]
    assert uf.load(path, signature="steep").run({"x": [1]})["y"].tolist() == [9]
    overview = uf.analysis.inspect(path)
    assert (overview.format, overview.ops) == ("Line", {"Scale": 1})


def test_it_writes_back_from_its_file_even_by_way_of_ufz(path):
    uf.load(path).save(path.with_suffix(".ufz"))
    graph = uf.load(path.with_suffix(".ufz"))
    graph["slope"].value = np.float32(5)
    graph.save(target := path.with_suffix(".line"))
    assert json.loads(target.read_text()[4:]) == {"slope": 5, "steep": 9, "author": "kept"}


def test_refusals_name_it(path):
    graph = uf.load(path)
    with pytest.raises(uf.ModelFileError, match=r"expected the extension \.fb or .*\.line or \.onnx"):
        graph.save(path)
    with pytest.raises(uf.ModelFileError, match=r"\.line files have no option opset"):
        graph.save(path.with_suffix(".line"), opset=18)
    graph.save(other := path.with_suffix(".onnx"))
    with pytest.raises(uf.ModelFileError, match="expected a line or a SavedModel"):
        uf.load(other, signature="steep")


def test_a_ufz_file_opens_without_the_format_that_it_came_from(path):
    uf.load(path).save(saved := path.with_suffix(".ufz"))
    registry.FORMATS.remove(LINE)
    assert uf.load(saved).run({"x": [1]})["y"].tolist() == [2]


def test_the_registry_loads_no_library_of_a_format():
    libraries = {"onnx", "flatbuffers", "google.protobuf"}
    program = f"import sys, unfreeze.formats; print(sorted({libraries} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"

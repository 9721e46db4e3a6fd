"""Each optional dependency loads on first use, and one that is missing is named with its install command."""

import ast
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unfreeze as uf
from tests import ROOT
from tests.finetune.tuning_cases import mlp
from tests.support.command_line import failure
from tests.support.helpers import ENGINES, write_onnx
from unfreeze._util.extras import import_extra
from unfreeze.engine.cuda import gpu, nvrtc

PACKAGE = Path(uf.__file__).parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PROVIDES = {
    "cuda": {"cuda": "cuda-bindings", "cupy": "cupy-cuda"},
    "excel": {"openpyxl": "openpyxl"},
    "hub": {"huggingface_hub": "huggingface_hub"},
    "images": {"PIL": "pillow"},
    "jax": {"jax": "jax"},
    "keras": {"h5py": "h5py"},
    "language": {"jinja2": "jinja2", "safetensors": "safetensors"},
    "torch": {"torch": "torch"},
    "parquet": {"pyarrow": "pyarrow"},
    "ray": {"ray": "ray"},
    "text": {"tokenizers": "tokenizers"},
}
"""For each extra, the distribution that it installs for each module."""
OPTIONAL = {module for modules in PROVIDES.values() for module in modules}


@pytest.fixture(autouse=True)
def without_extras(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos/cats", "photos/dogs"):
        Path(folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"{folder}/0.png")
    for name in {*OPTIONAL, *(name for name in sys.modules if name.partition(".")[0] in OPTIONAL)}:
        monkeypatch.setitem(sys.modules, name, None)


def naming(extra):
    return rf"needs \w+: pip install 'unfreeze\[{extra}\]'"


@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("hub", "inspect hf://owner/repo/model.onnx"),
        ("parquet", "finetune table.onnx --data rows.parquet --label y --out tuned.onnx"),
        ("images", "finetune image.onnx --data photos --out tuned.onnx"),
        ("images", "run image.onnx photos/cats/0.png"),
        ("images", "explain image.onnx photos/cats/0.png"),
        ("text", "finetune text.onnx --data rows.csv --label y --text a --tokenizer tokenizer.json --out tuned.onnx"),
        ("text", "run text.onnx --text hello"),
        ("ray", "finetune table.onnx --data rows.csv --label y --workers 2 --out tuned.onnx"),
        ("cuda", "run table.onnx --random --device cuda"),
    ],
)
def test_a_command_names_the_extra(extra, line, monkeypatch):
    monkeypatch.setattr(gpu, "_opened", gpu.Gpu)
    mlp("table.onnx")
    write_onnx("image.onnx", "model (float[n, 3, 4, 4] x) => (float[n, 48] y) { y = Flatten(x) }")
    write_onnx("text.onnx", "model (int64[n, k] input_ids) => (float[n, k] y) { y = Cast<to = 1>(input_ids) }")
    Path("rows.csv").write_text("a,b,c,y\n" + "1,2,3,no\n4,5,7,yes\n" * 4)
    Path("rows.parquet").write_bytes(b"PAR1")
    Path("tokenizer.json").write_text('{"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}')
    assert f"pip install 'unfreeze[{extra}]'" in failure(*line.split())


def test_pictures_and_kernels_name_the_extra():
    with pytest.raises(uf.MissingExtraError, match=naming("images")):
        uf.pictures.overlay(np.ones((4, 4, 3)), np.eye(2))
    with pytest.raises(uf.MissingExtraError, match=naming("cuda")):
        nvrtc.compile_module("", "90")


@pytest.mark.parametrize("engine", ENGINES)
def test_decoding_an_image_still_raises_an_op_error(engine):
    graph = uf.load(write_onnx("model.onnx", "model (uint8[n] x) => (uint8[h, w, 3] y) { y = ImageDecoder(x) }"))
    with pytest.raises(uf.MissingExtraError, match=naming("images")) as caught:
        graph.run({"x": np.zeros(3, np.uint8)}, engine=engine)
    assert isinstance(caught.value, uf.OpError)


def test_workers_still_raise_a_training_error():
    graph = uf.Graph()
    loss = uf.ops.mean(graph.placeholder("x", "float32", ("n",)) * graph.parameter("w", np.float32(1)))
    with pytest.raises(uf.MissingExtraError, match=naming("ray")) as caught:
        uf.Trainer(loss, uf.optim.SGD()).fit({"x": np.ones(4)}, workers=2)
    assert isinstance(caught.value, uf.TrainingError)


@pytest.mark.parametrize("fault", ["import its_own_dependency", "raise ImportError('its_own_dependency')"])
def test_an_extra_that_is_broken_says_why(fault, tmp_path, monkeypatch):
    (tmp_path / "damaged.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(uf.MissingExtraError, match=r"does not load .*its_own_dependency.*unfreeze\[images\]"):
        import_extra("damaged", "images", "drawing")


def imported_when_run(node):
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            children = node.orelse
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module):
            return [module]
        case _:
            children = ast.iter_child_nodes(node)
    return [name for child in children for name in imported_when_run(child)]


def test_the_source_reaches_extras_only_through_import_extra():
    asked = set()
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        if any(name in text for name in OPTIONAL):
            tree = ast.parse(text)
            assert not {name.partition(".")[0] for name in imported_when_run(tree)} & OPTIONAL, path
            calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
            asked |= {call.args[1].value for call in calls if getattr(call.func, "id", "") == "import_extra"}
    assert asked == PROVIDES.keys()


def test_each_extra_installs_what_it_is_named_for_and_released_ones_stay():
    for extra, modules in PROVIDES.items():
        assert all(any(item.startswith(name) for item in EXTRAS[extra]) for name in modules.values()), extra
    assert {*PROVIDES, "cuda12", "demo", "test", "lint", "benchmark"} <= EXTRAS.keys()

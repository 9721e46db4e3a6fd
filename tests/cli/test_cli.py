"""What all commands share: help, failures, output and sources."""

import csv
import io
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.command_line import call, call_json, failure
from tests.support.helpers import normal
from unfreeze.cli import options, output
from unfreeze.cli.main import _COMMANDS
from unfreeze.finetune.data.images import PIXELS
from unfreeze.formats.hub import _REFUSALS

HOSTILE = "a\x1b[2J\x9b\r\n\u202eb"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("batch", 3))
    uf.ops.log(x @ graph.constant("w", np.abs(normal(3, 400)))).rename("y")
    graph.save("model.onnx")
    return "model.onnx"


def test_help_loads_nothing_heavy():
    code = f"""
import sys
from unfreeze.cli.main import main
for words in [[], *([name] for name in {_COMMANDS})]:
    main([*words, "--help"], "unfreeze", standalone_mode=False)
heavy = {{"numpy", "onnx", "llvmlite", "unfreeze.engine", "unfreeze.ops"}} & set(sys.modules)
assert not heavy, heavy
"""
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    for name in _COMMANDS:
        assert f"  unfreeze {name} " in text.split(f"Usage: unfreeze {name} ")[1].split("Options:")[0]


def test_the_choices_in_the_help_are_those_of_the_library():
    assert tuple(PIXELS) == options.PIXEL_RANGES


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (PermissionError(13, "Permission denied", "a.npy"), 1, "Error: 'a.npy': Permission denied\n"),
        (MemoryError(), 1, "Error: out of memory;"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (ZeroDivisionError("oops"), 1, "Error: ZeroDivisionError: oops (test_cli.py:"),
        (uf.GraphError("a\x1b[2J"), 1, "Error: a\\x1b[2J\n"),
    ],
)
def test_a_failure_is_a_message_and_a_status(error, status, message, model, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(uf.Graph, "run", fail)
    result = call("run", model, "--random", status=status)
    assert message in result.stderr
    assert "Traceback" not in result.output
    assert result.stdout == ""


def test_a_closed_pipe_ends_the_command_quietly(model):
    command = [sys.executable, "-m", "unfreeze", "run", model, "x=1,2,3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(model, monkeypatch):
    monkeypatch.setattr(uf.Graph, "run", lambda *args, **kwargs: warnings.warn("a\n  b", stacklevel=1) or {"y": None})
    assert call("run", model, "x=1,2,3").stderr == "Warning: a b\n"


def test_json_is_valid_with_nan_and_infinity(model):
    (entry,) = call_json("run", model, "x=[[-1,-1,-1],[0,0,0],[inf,1,1]]")["outputs"].values()
    assert [row[0] for row in entry["values"]] == ["NaN", "-Infinity", "Infinity"]
    assert entry["not_finite"] == 1200


def test_names_from_a_file_stay_text(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder(HOSTILE + "in", "float32", (HOSTILE + "size", 2))
    uf.ops.round(x @ graph.constant(HOSTILE + "w", normal(2, 2))).rename(HOSTILE)
    graph.metadata[HOSTILE] = HOSTILE
    graph.save(path := tmp_path / "names.onnx")
    for words in (
        ["inspect", path, "--weights", "--tensors"],
        ["run", path, "--random"],
        ["grad", path, "--random"],
        ["explain", path, "--random"],
        ["compare", path, path],
        ["bench", path, "--runs", 1, "--profile"],
        ["convert", path, tmp_path / "out.ufz"],
    ):
        text = call(*words).output
        assert "a\\x1b[2J\\x9b\\r\\n\\u202eb" in text
        assert all(line.isprintable() for line in text.split("\n"))
    assert failure("run", path, "--size", "no=1").rstrip("\n").isprintable()
    assert call_json("inspect", path)["outputs"][0]["name"] == HOSTILE


def test_no_csv_cell_is_a_formula():
    output.write_csv(text := io.StringIO(), [["=1+1", " @a", "-x", "-1.5", -2, "a,\nb", "\t=1"]])
    assert list(csv.reader([text.getvalue()])) == [["'=1+1", "' @a", "'-x", "-1.5", "-2", "a,\\nb", "\\t=1"]]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Copies files from `hub.files` on request, and knows no network."""
    errors = SimpleNamespace(**{name: type(name, (Exception,), {}) for name in _REFUSALS})
    hub = SimpleNamespace(errors=errors, files={}, requests=[], failure=errors.EntryNotFoundError())

    def download(repo_id, filename, revision):
        hub.requests.append((repo_id, revision, filename))
        if filename not in hub.files:
            raise hub.failure
        (path := tmp_path / "cache" / filename).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hub.files[filename])
        return str(path)

    hub.hf_hub_download = download
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    return hub


def test_a_model_on_the_hub_brings_its_data_files(hub, model, tmp_path):
    onnx.save(onnx.load(model), "split.onnx", save_as_external_data=True, location="weights.bin")
    hub.files["onnx/split.onnx"] = (tmp_path / "split.onnx").read_bytes()
    source = "hf://owner/repo@v2/onnx/split.onnx"
    assert "'weights.bin', which holds the weights of" in failure("run", source, "x=1,2,3")
    hub.files["onnx/weights.bin"] = (tmp_path / "weights.bin").read_bytes()
    assert call_json("run", source, "x=1,2,3") == call_json("run", model, "x=1,2,3")
    assert hub.requests[-1] == ("owner/repo", "v2", "onnx/weights.bin")


def test_the_hub_is_not_asked_for_data_outside_the_folder(hub, model):
    proto = onnx.load(model)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "../secret")
    proto.graph.initializer[0].ClearField("raw_data")
    hub.files["a/m.onnx"] = proto.SerializeToString()
    assert "inside the model's folder" in failure("inspect", "hf://owner/repo/a/m.onnx")
    assert len(hub.requests) == 1


def test_a_failed_download_names_its_cause(hub):
    assert "the repository has no such file" in failure("inspect", "hf://owner/repo/m.onnx")
    hub.failure = hub.errors.LocalEntryNotFoundError()
    assert "the Hub cannot be reached" in failure("inspect", "hf://owner/repo/m.onnx")
    hub.failure = TimeoutError("timed out")
    assert "cannot download 'hf://owner/repo/m.onnx': timed out" in failure("inspect", "hf://owner/repo/m.onnx")
    assert "expected hf://owner/repo/file" in failure("inspect", "hf://owner/repo")

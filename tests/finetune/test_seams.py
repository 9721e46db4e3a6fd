"""A new task or modality is one file and one line that registers it. This file is both."""

import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from tests.finetune.tuning_cases import Tuned, blobs, mlp, write_table
from unfreeze import metrics, ops
from unfreeze.cli.main import main
from unfreeze.finetune.data import reading
from unfreeze.finetune.data.examples import Arrays
from unfreeze.finetune.data.modality import Labelled
from unfreeze.finetune.description import Description
from unfreeze.finetune.tasks import TASKS
from unfreeze.finetune.tasks.task import Objective, Task

X, CLASSES = blobs(raw=False)
TAGS = ["red round", "round", "red"]


class Tags(Task):
    """Any of two words."""

    @classmethod
    def read_column(cls, table, column, say):
        return np.array([[tag in cell for tag in ("red", "round")] for cell in table.cells(column)], np.float32)

    @classmethod
    def of(cls, data, context):
        return cls(data.labels)

    def fit_head(self, ending):
        return ending.renew(2, None, "logits")

    def objective(self, graph, head):
        wanted = graph.placeholder("wanted", "float32", (None, 2))
        loss = ops.binary_cross_entropy_with_logits(head.logits, wanted)
        metric = metrics.Binary(ops.sigmoid(head.logits), wanted)
        return Objective(loss, "binary cross-entropy", metric, {wanted: lambda rows: self.values[rows]})

    def describe(self, description, head):
        description.details["tags"] = ["red", "round"]

    @classmethod
    def predictions(cls, stored, scores, examples, top):
        names = examples.names
        tags = np.array(stored.details["tags"])
        return [{"example": name, "tags": " ".join(tags[row > 0])} for name, row in zip(names, scores, strict=True)]


class Points:
    """Lines of three numbers and a class."""

    OPTIONS = ()

    def recognises(self, source, stored):
        return source.paths[0].suffix == ".points"

    def read(self, graph, source, stored, say):
        rows = np.loadtxt(source.path, np.float32)
        return Arrays({"x": rows[:, :3]}, [f"point {place}" for place in range(len(rows))])

    def read_labelled(self, graph, source, stored, reader, say):
        labels = reader.read_array(np.loadtxt(source.path)[:, 3], str(source.path))
        return Labelled(self.read(graph, source, stored, say), labels, Description())


def run(*words):
    return CliRunner().invoke(main, ["run", *map(str, words), "--json"])


@pytest.fixture
def model(tmp_path):
    return mlp(tmp_path / "model.onnx")


def test_a_new_task_is_tuned_and_run(tmp_path, model, monkeypatch):
    wanted = [TAGS[index] for index in CLASSES]
    table = write_table(tmp_path / "data.csv", X, wanted)
    with monkeypatch.context() as patch:
        patch.setitem(TASKS, "tags", f"{__name__}:Tags")
        patch.setitem(sys.modules, "unfreeze.cli.finetune", None)
        del sys.modules["unfreeze.cli.finetune"]  # it reads the choices of --task as it is imported
        tuned = Tuned(model, table, "--label", "kind", "--task", "tags")
        assert [row["tags"] for row in json.loads(run(tuned.path, table).stdout)["predictions"]] == wanted
    assert [item.name for item in tuned.session.get_inputs()] == ["x"]
    assert "the task 'tags', which this release lacks" in run(tuned.path, table).stderr


def test_a_new_modality_is_tuned_and_run(tmp_path, model, monkeypatch):
    monkeypatch.setattr(reading, "MODALITIES", [Points(), *reading.MODALITIES])
    np.savetxt(data := tmp_path / "data.points", np.column_stack([X, CLASSES]))
    predictions = json.loads(run(Tuned(model, data).path, data).stdout)["predictions"]
    assert [int(row["label"]) for row in predictions] == CLASSES.tolist()

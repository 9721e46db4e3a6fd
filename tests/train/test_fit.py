import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unfreeze as uf
from tests import ROOT
from tests.support.helpers import ENGINES, normal
from unfreeze import ops
from unfreeze._util import events
from unfreeze.callbacks import Callback, Checkpoint, CSVLog, EarlyStopping, TensorBoard

X = normal(22, 3, dtype=float)
Y = (X @ [1, -1, 2] > 0).astype(int)
DATA = {"x": X, "labels": Y}
EXAMPLES = [{"x": x.tolist(), "label": int(y), "text": "unused", "logits": 0} for x, y in zip(X, Y, strict=True)]


def classifier(dropout=0.0, engine="reference", **options):
    graph = uf.Graph()
    x, labels = graph.placeholder("x", "float64", ("n", 3)), graph.placeholder("labels", "int64", ("n",))
    x = ops.dropout(x, rate=dropout) if dropout else x
    logits = (x @ graph.parameter("w", normal(3, 2, dtype=float))).rename("logits")
    optimizer = uf.optim.Adam(uf.schedules.Exponential(0.1, 0.9, by="epoch"))
    return graph, uf.Trainer(uf.losses.cross_entropy(logits, labels).rename("loss"), optimizer, engine, **options)


class Tensor:
    """Like one of PyTorch's that requires a gradient."""

    def __init__(self, array):
        self.numpy, self.dtype = lambda: array, array.dtype
        self.detach = self.cpu = lambda: self


def default_collate(rows):
    return {"x": [Tensor(column) for column in X[rows].T], "labels": Tensor(Y[rows]), "text": ["unused"] * len(rows)}


class Loader:
    collate_fn, batch_sampler = staticmethod(default_collate), np.split(np.arange(22), range(3, 22, 3))

    def __iter__(self):
        return map(self.collate_fn, self.batch_sampler)


class Dataset:
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return Tensor(X[row]), Y[row]


class Stream:
    def __iter__(self):
        return iter(EXAMPLES)


class At(Callback):
    def __init__(self, batch, action):
        self.batch, self.action = batch, action

    def on_step(self, run, loss):
        if len(run.history.step_losses) == self.batch:
            self.action(run)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, Y), {"batch_size": 3}),
        ({"a": X, "b": Y, "x": Y}, {"batch_size": 3, "columns": {"a": "x", "b": "labels"}}),
        (EXAMPLES, {"batch_size": 3}),
        (Dataset(), {"batch_size": 3}),
        (Stream(), {"batch_size": 3}),
        (Loader(), {}),
        ([[X[rows], Y[rows]] for rows in Loader.batch_sampler], {}),
        ([({"x": X[rows]}, Y[rows]) for rows in Loader.batch_sampler], {}),
        ([(Y[rows], rows, X[rows]) for rows in Loader.batch_sampler], {"columns": ["labels", None, "x"]}),
    ],
)
def test_every_form_of_data_gives_the_same_steps(data, options):
    by_hand = classifier()[1]
    expected = [by_hand.step({"x": X[rows], "labels": Y[rows]}) for rows in Loader.batch_sampler]
    assert classifier()[1].fit(data, shuffle=False, **options).step_losses == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("count", [9, 1100])
@pytest.mark.parametrize("form", ["table", "list", "stream"])
def test_each_epoch_has_every_example_once_in_a_new_order(form, count):
    graph, seen = uf.Graph(), []
    trainer = uf.Trainer(ops.sum(graph.placeholder("x", "float64", ("n",)) * graph.parameter("w", 1.0)), uf.optim.SGD())
    trainer.step = lambda batch: seen.extend(batch[graph["x"]].tolist()) or 0.0
    stream = type("Stream", (), {"__iter__": lambda _: iter(range(count))})()
    trainer.fit({"table": {"x": np.arange(count)}, "list": list(range(count)), "stream": stream}[form], 2)
    assert sorted(seen[:count]) == sorted(seen[count:]) == list(range(count)) != seen[:count] != seen[count:]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": X, "target": Y}, {}, r"\['x', 'labels'\], got the columns \['x', 'target'\]"),
        ([(X, Y, Y)], {}, "columns="),
        ([DATA], {"batch_size": 4}, "in batches already"),
        ([{"x": [1, 2, 3], "labels": 0}, {"x": [1, 2], "labels": 0}], {}, "'x'.*pad"),
        ([], {}, "at least one batch"),
        ("data.csv", {}, "got str"),
        (DATA, {"callbacks": [EarlyStopping()]}, "validation data"),
        (DATA, {"validation": DATA, "metrics": ["accuracy"]}, "Classification"),
    ],
)
def test_a_mistake_is_named_before_any_step(data, options, message):
    trainer = classifier()[1]
    with pytest.raises(uf.TrainingError, match=message):
        trainer.fit(data, **options)
    assert trainer.steps == 0


def test_validation_measures_all_examples_alike():
    (graph, trainer), metric = classifier(), uf.metrics.Classification("logits", "labels")
    scores = trainer.fit(DATA, 2, batch_size=5, validation=EXAMPLES, metrics=metric).validation[-1]
    whole = graph.run(DATA, ["loss", "logits"])
    assert scores["loss"] == pytest.approx(whole["loss"], rel=1e-12)
    assert scores["accuracy"] == np.mean(whole["logits"].argmax(1) == Y)
    assert trainer.evaluate(Loader(), metric) == pytest.approx(scores)
    assert uf.evaluate(graph, DATA, metric, loss="loss") == pytest.approx(scores)


def test_validation_leaves_the_random_numbers_of_training_alone():
    with_it, without = classifier(0.5)[1].fit(DATA, 3, validation=DATA), classifier(0.5)[1].fit(DATA, 3)
    assert with_it.step_losses == without.step_losses


def whole_run(folder, *more, engine="reference", data=DATA):
    """Validation is on the wrong labels, so the first epoch is the best, and the fourth the last."""
    graph, trainer = classifier(0.3, engine, accumulate=2)
    path, stopping = Path(folder, "run.ufz"), EarlyStopping(patience=3)
    callbacks = [Checkpoint(path, steps=2), stopping, CSVLog(Path(folder, "log.csv")), *more]
    trainer.fit(data, 9, batch_size=5, validation={"x": X, "labels": 1 - Y}, callbacks=callbacks, resume=path)
    last = uf.load(path)["w"].value.tolist()
    return graph["w"].value.tolist(), last, trainer.steps, stopping.best_epoch, Path(folder, "log.csv").read_text()


def test_early_stopping_ends_with_the_best_weights(tmp_path):
    weights, last, steps, best_epoch, log = whole_run(tmp_path)
    graph, trainer = classifier(0.3, accumulate=2)
    trainer.fit(DATA, 1, batch_size=5)
    assert (weights, steps, best_epoch, len(log.splitlines())) == (graph["w"].value.tolist(), 10, 1, 5)
    assert whole_run(tmp_path) == (weights, last, steps, best_epoch, log)  # nothing is left to do


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("when", ["in an epoch", "while saving"])
def test_a_killed_run_ends_like_an_unbroken_one(when, tmp_path):
    die = "os.kill(os.getpid(), signal.SIGKILL)"
    action = die if when == "in an epoch" else f"setattr(os, 'fsync', lambda file: {die})"
    code = (
        f"from tests.train.test_fit import *; whole_run(sys.argv[1], At(13, lambda run: {action}), engine='compiled')"
    )
    child = subprocess.run([sys.executable, "-c", code, tmp_path / "killed"], cwd=ROOT)
    assert child.returncode == -signal.SIGKILL
    left = uf.Trainer.from_config(uf.load(tmp_path / "killed" / "run.ufz"))
    assert (left.steps, left.epochs) == (6, 2)
    assert whole_run(tmp_path / "killed", engine="compiled") == whole_run(tmp_path / "unbroken", engine="compiled")


@pytest.mark.parametrize("data", [DATA, EXAMPLES, Stream()])
@pytest.mark.parametrize("batch", [7, 10])
def test_ctrl_c_keeps_the_work(batch, data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        whole_run(tmp_path / "a", At(batch, lambda run: signal.raise_signal(signal.SIGINT)), data=data)
    assert uf.Trainer.from_config(uf.load(tmp_path / "a" / "run.ufz")).steps == batch // 2
    assert whole_run(tmp_path / "a", data=data) == whole_run(tmp_path / "b", data=data)


def test_ctrl_c_between_the_update_and_the_count(monkeypatch):
    (graph, trainer), (twin, unbroken), copy = classifier(), classifier(), np.copyto
    with monkeypatch.context() as patch:
        patch.setattr(np, "copyto", lambda *arrays: (copy(*arrays), signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            trainer.step(DATA)
    unbroken.step(DATA)
    assert (trainer.steps, trainer.step(DATA)) == (1, unbroken.step(DATA))
    assert graph["w"].value.tolist() == twin["w"].value.tolist()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_resuming_notices_other_data_and_other_settings(tmp_path):
    trainer, path = classifier()[1], tmp_path / "run.ufz"
    with pytest.raises(ZeroDivisionError):
        trainer.fit(DATA, batch_size=5, callbacks=[Checkpoint(path), At(2, lambda run: 1 / 0)])
    with pytest.raises(uf.TrainingError, match="'batch_size': 5"):
        classifier()[1].fit(DATA, batch_size=4, resume=path)
    with pytest.raises(uf.TrainingError, match="its clip_norm"):
        classifier(clip_norm=1)[1].fit(DATA, batch_size=5, resume=path)
    with pytest.warns(RuntimeWarning, match="batch 2 differs"):
        assert len(trainer.fit({"x": -X, "labels": Y}, batch_size=5, resume=True).step_losses) == 3


def test_only_the_latest_checkpoints_are_kept(tmp_path):
    classifier()[1].fit(DATA, batch_size=3, callbacks=Checkpoint(tmp_path / "a.ufz", steps=2, keep=3))
    steps = {file.name: uf.Trainer.from_config(uf.load(file)).steps for file in tmp_path.iterdir()}
    assert steps == {"a.ufz": 8, "a.step-6.ufz": 6, "a.step-4.ufz": 4}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([-1, 1], "the log node 'logarithm' first produced NaN"),
        ([0, 1], "the log node 'logarithm' first produced an infinity"),
        ([np.nan, 1], "the feed for 'x' holds NaN"),
        ([2, 1], "of the backward pass first produced"),
    ],
)
def test_the_source_of_a_non_finite_value_is_named(x, cause, engine):
    graph = uf.Graph()
    product = graph.placeholder("x", "float64", (2,)) * graph.parameter("w", [1.0, 1.0])
    harmless = ops.softmax(product + graph.constant("mask", [0, -np.inf]))
    loss = ops.sum(harmless + ops.log(product).rename("logarithm") + ops.sqrt(2 - product))
    with pytest.raises(uf.TrainingError, match=cause):
        uf.Trainer(loss, uf.optim.SGD(), engine).fit([{"x": x}])
    assert graph["w"].value.tolist() == [1, 1]


def test_names_stay_text_in_csv(tmp_path):
    class Named(Callback):
        def on_epoch(self, run, scores):
            scores.update({"=1+1": -1.5, "a;@b": 2, 'c,"d"': 3, "猫\n=\x1b\ud800": 4})

    history = classifier()[1].fit(DATA, 2, callbacks=[Named(), CSVLog(tmp_path / "log.csv")])
    header, _, second = csv.reader((tmp_path / "log.csv").read_text("utf-8").splitlines())
    assert header == ["epoch", "step", "loss", "'=1+1", "a;'@b", 'c,"d"', r"猫\n=\x1b\ud800"]
    assert list(map(float, second)) == [2, 2, history.epoch_losses[1], -1.5, 2, 3, 4]


def test_tensorboard_events(tmp_path):
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    def fields(message):
        return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(message))}

    history = classifier()[1].fit(DATA, batch_size=11, callbacks=TensorBoard(tmp_path))
    rest, found = next(tmp_path.glob("events.out.tfevents.*")).read_bytes(), []
    while rest:
        end = 12 + int.from_bytes(rest[:8], "little")
        assert (rest[8:12], rest[end : end + 4]) == (events._masked_crc(rest[:8]), events._masked_crc(rest[12:end]))
        event, rest = fields(rest[12:end]), rest[end + 4 :]
        if 5 in event:
            value = fields(fields(event[5])[1])
            found.append((event[2], value[1], np.uint32(value[2]).view("f4")))
    first, second, mean = np.float32(history.step_losses + history.epoch_losses)
    assert found == [(1, b"step_loss", first), (2, b"step_loss", second), (2, b"loss", mean)]
    crc = 0xE3069283  # CRC-32C's published check value
    assert int.from_bytes(events._masked_crc(b"123456789"), "little") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32

"""Tests on a real Ray. test_workers.py runs them in a network namespace, as Ray probes outside addresses."""

import os
import signal
import socket

import numpy as np
import pytest

import unfreeze as uf
from tests.finetune.tuning_cases import Tuned, blobs, mlp, write_table
from tests.support.helpers import normal
from tests.train.test_fit import DATA, At, X, classifier
from unfreeze.callbacks import Checkpoint

OPTIONS = {"batch_size": 7, "validation": DATA}  # parts of 3 and 4 examples, and at last of 0 and 1


@pytest.fixture(scope="module", autouse=True)
def ray():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_workers.py instead"
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    yield ray
    ray.shutdown()


def process_ids(ray, run):
    return ray.get([worker.__ray_call__.remote(lambda _: os.getpid()) for worker in run._loop._stepper._workers])


def test_two_workers_match_one_though_they_are_killed(ray, tmp_path):
    (graph, trainer), (twin, alone) = (classifier(engine="compiled", accumulate=2, clip_norm=0.5) for _ in range(2))
    expected, seen = alone.fit(DATA, 4, **OPTIONS), set()

    def die_in_the_next_update(worker):
        worker._phases.update = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        At(1, lambda run: seen.update(process_ids(ray, run))),
        At(5, lambda run: os.kill(process_ids(ray, run)[0], signal.SIGKILL)),
        At(10, lambda run: run._loop._stepper._workers[0].__ray_call__.remote(die_in_the_next_update)),
        At(13, lambda run: seen.update(process_ids(ray, run))),
        Checkpoint(tmp_path / "run.ufz"),
    ]
    history = trainer.fit(DATA, 4, workers=2, callbacks=callbacks, **OPTIONS)
    assert len(seen) == 4
    assert history.step_losses == pytest.approx(expected.step_losses, rel=1e-12)
    assert history.validation[-1] == pytest.approx(expected.validation[-1], rel=1e-12)
    assert graph["w"].value == pytest.approx(twin["w"].value, rel=1e-12)
    resumed = uf.Trainer.from_config(uf.load(tmp_path / "run.ufz"), "reference")
    assert resumed.fit(DATA, 3).step_losses == pytest.approx(alone.fit(DATA, 3).step_losses, rel=1e-12)


def test_losing_all_workers_costs_the_steps_since_the_checkpoint(ray, tmp_path):
    (graph, trainer), (twin, alone) = classifier(dropout=0.3), classifier(dropout=0.3)
    checkpoint = Checkpoint(tmp_path / "run.ufz", steps=5)
    kill = At(7, lambda run: os.kill(*process_ids(ray, run), signal.SIGKILL))
    with pytest.raises(uf.TrainingError, match="all workers were lost; the trainer is at step 5"):
        trainer.fit(DATA, 3, workers=1, callbacks=[checkpoint, kill], **OPTIONS)
    trainer.fit(DATA, 3, resume=checkpoint.path, **OPTIONS)
    alone.fit(DATA, 3, **OPTIONS)
    assert graph["w"].value == pytest.approx(twin["w"].value, rel=1e-12)


def test_training_mode_averages_the_statistics_of_the_parts():
    graph = uf.Graph()
    x, parts = graph.placeholder("x", "float64", ("n", 3)), X[:16].reshape(2, 2, 4, 3)
    stored = (graph.constant(name, np.ones(3)) for name in ("scale", "bias", "mean", "variance"))
    z = uf.ops.dropout(uf.ops.batch_norm(x, *stored), 0.5) @ graph.parameter("w", np.eye(3))
    trainer = uf.Trainer(uf.ops.mean(z * z), uf.optim.SGD(0.1), "reference", training_mode=True)
    trainer.fit({"x": X[:16]}, batch_size=8, shuffle=False, workers=2)
    mean = variance = np.ones(3)
    for halves in parts:
        mean = 0.9 * mean + 0.1 * halves.mean(axis=(0, 1))
        variance = 0.9 * variance + 0.1 * halves.var(axis=1, ddof=1).mean(axis=0)
    assert graph["mean"].value == pytest.approx(mean)
    assert graph["variance"].value == pytest.approx(variance)
    assert not np.allclose(graph["w"].value, np.eye(3))
    z = ((X - mean) / np.sqrt(variance + 1e-5) + 1) @ graph["w"].value
    assert trainer.evaluate({"x": X})["loss"] == pytest.approx(np.mean(z * z))


def test_a_non_finite_loss_on_one_worker_stops_all(ray):
    ray.shutdown()  # so that fit starts a Ray of its own
    (graph, trainer), (twin, alone) = classifier(), classifier()
    with pytest.raises(uf.TrainingError, match=r"step 2 made no update.*the feed for 'x' holds NaN"):
        trainer.fit([DATA, DATA | {"x": np.vstack([X[:-1], [np.nan] * 3])}], workers=2)
    alone.step(DATA)
    assert (trainer.steps, ray.is_initialized()) == (1, False)
    assert graph["w"].value == pytest.approx(twin["w"].value, rel=1e-12)


def test_the_command_gives_the_same_model_with_workers(tmp_path):
    x, labels = blobs(count=40)
    given = mlp(tmp_path / "model.onnx", 5, batch=1), write_table(tmp_path / "data.csv", x, labels), "--label", "kind"
    alone = Tuned(*given, epochs=2)(x=np.float32(x))
    assert Tuned(*given, "--workers", 2, epochs=2)(x=np.float32(x)) == pytest.approx(alone, abs=1e-4)


def test_workers_train_quantised_weights_as_one_process_does(tmp_path):
    data, saved = {"x": normal(40, 3)}, []
    original = uf.load(mlp(tmp_path / "model.onnx", 5))
    uf.quantization.quantize(original, data, "int8", "uint8", epochs=0).save(tmp_path / "q.onnx")
    for workers in (0, 2):
        graph = uf.load(tmp_path / "q.onnx")
        outputs, before = graph.outputs, graph.run(data)
        graph.unfreeze(quantized=True)
        trainer = uf.Trainer(uf.ops.mean(uf.ops.square(outputs[0])), uf.optim.SGD(0.05))
        trainer.fit(data, 2, batch_size=20, shuffle=False, **{"workers": workers} if workers else {})
        graph.save(tmp_path / "tuned.onnx", outputs)
        saved.append(uf.load(tmp_path / "tuned.onnx").run(data)[outputs[0].name])
    assert np.mean(saved[1] ** 2) < 0.9 * np.mean(before[outputs[0].name] ** 2)
    assert saved[1] == pytest.approx(saved[0], abs=1e-5)

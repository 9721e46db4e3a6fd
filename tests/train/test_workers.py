import importlib.util
import os
import pickle
import shutil
import site
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import unfreeze as uf
from tests import ROOT
from tests.support.helpers import ENGINES, normal
from unfreeze import ops
from unfreeze.losses import cross_entropy
from unfreeze.train.replica import Replica, Task

DATA = {"x": normal(7, 30, dtype=float), "labels": np.array([0, 0, 1, 2, 0, 3, 1]), "weights": np.arange(7.0)}
LOSSES = {
    "mean": lambda z, labels, weights, w: cross_entropy(z, labels),
    "sum": lambda z, labels, weights, w: cross_entropy(z, labels, reduction="sum"),
    "ignored": lambda z, labels, weights, w: cross_entropy(z, labels, ignore_index=0),
    "by hand": lambda z, labels, weights, w: ops.sum(z * z) / ops.cast(ops.size(z, 0) * ops.size(z, 1), "float64"),
    "mixed": lambda z, labels, weights, w: (
        cross_entropy(z, labels, weights) - ops.mean(z) * ops.mean(w) + 0.1 * ops.sum(w * w) + ops.mean(weights)
    ),
}


def model(loss, engine="reference"):
    graph = uf.Graph()
    x, labels, weights = (graph.placeholder(name, item.dtype, ("n", *item.shape[1:])) for name, item in DATA.items())
    w = graph.parameter("w", normal(30, 4, dtype=float))
    return graph, uf.Trainer(loss(x @ w, labels, weights, w), uf.optim.SGD(0.1, momentum=0.9), engine)


def exchange(replicas, step):
    """One step without Ray. Gives the loss, and the most bytes that a worker received."""
    counts = []
    for replica, rows in zip(replicas, np.array_split(np.arange(7), len(replicas)), strict=True):
        feeds = {name: array[rows if len(rows) else [0]] for name, array in DATA.items()}
        counts.append(replica.count(Task(step + 1, feeds, len(rows) / 7, (step, 0, 0))))
    columns = list(zip(*(replica.learn(*counts) for replica in replicas), strict=True))
    sums = [replica.add(*column) for replica, column in zip(replicas, columns, strict=True)]
    (outcome,) = {replica.update(*sums) for replica in replicas}
    return outcome.loss, max(sum(part.nbytes for part in (*column[1:], *sums[1:])) for column in columns)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("loss", LOSSES)
def test_uneven_parts_give_the_step_of_the_whole_batch(loss, engine):
    graph, trainer = model(LOSSES[loss])
    replicas = [Replica(pickle.dumps(graph), engine) for _ in range(3)]
    for step in range(2):
        assert exchange(replicas, step)[0] == pytest.approx(trainer.step(DATA), rel=1e-12)
    assert replicas[2].state()["w", ""] == pytest.approx(graph["w"].value, rel=1e-10)


@pytest.mark.parametrize("workers", [2, 11])
def test_traffic_stays_under_twice_the_gradients(workers):
    graph, trainer = model(LOSSES["ignored"])
    loss, received = exchange([Replica(pickle.dumps(graph), "reference") for _ in range(workers)], 0)
    assert received < 2 * graph["w"].value.nbytes
    assert loss == pytest.approx(trainer.step(DATA), rel=1e-12)


@pytest.mark.parametrize("loss", [lambda z, *_: ops.sqrt(ops.mean(z * z)), lambda z, *_: ops.max(z)])
def test_a_loss_that_cannot_be_split_is_refused(loss):
    with pytest.raises(uf.TrainingError, match=r"(sqrt|max) node"):
        exchange([Replica(pickle.dumps(model(loss)[0]), "reference") for _ in range(2)], 0)


def test_examples_that_affect_each_other_are_noticed():
    def gap(loss):
        replica = Replica(pickle.dumps(model(loss)[0]), "reference")
        parts = [{name: array[rows] for name, array in DATA.items()} for rows in ([2, 3], [2], [3])]
        return abs(replica.loss_over(parts[0]) - replica.loss_over(*parts[1:]))

    assert gap(LOSSES["mixed"]) < 1e-12
    assert gap(lambda z, labels, *_: cross_entropy(z - ops.mean(z, axis=0), labels)) > 0.1


# Sets IFF_UP on the loopback device with SIOCSIFFLAGS.
LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sh22x', b'lo', 1))"


def test_on_a_local_ray():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if shutil.which("unshare") is None:
        pytest.skip("Ray runs only in a network namespace, and there is no unshare to make one")
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    if (trial := subprocess.run([*isolated, LOOPBACK_UP], capture_output=True, text=True)).returncode:
        pytest.skip(f"Ray runs only in a network namespace, and none can be made: {trial.stderr.strip()}")
    code = f"{LOOPBACK_UP}; import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
    # Ray leaves files open, and warns of its own future.
    arguments = [
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        "-Wdefault",
        "-Werror::RuntimeWarning",
        "tests/train/ray_scenarios.py",
    ]
    with tempfile.TemporaryDirectory() as folder:  # short, as the paths of sockets are limited
        settings = os.environ | {"RAY_TMPDIR": folder, "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
        settings |= {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}  # Ray writes to the home folder
        settings["RAY_worker_niceness"] = "0"  # or they starve on a busy machine
        child = subprocess.run(
            [*isolated, code, *arguments, f"--basetemp={folder}/pytest"],
            cwd=ROOT,
            env=settings,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert child.returncode == 0, child.stdout + child.stderr

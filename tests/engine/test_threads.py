import signal
import threading

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.engine.threads import cgroup_limits


def test_the_count_can_change_between_calls():
    graph, x = uf.Graph(), normal(300, 200)
    y = ops.softmax(graph.placeholder("x", "float32", (None, 200)) @ normal(200, 200) * 0.1)
    results = []
    try:
        for count in (1, 7, 3):
            uf.set_threads(count)
            results.append(graph.run({"x": x}, y, "compiled")[y.name])
            assert uf.get_threads() == count
    finally:
        uf.set_threads(None)
    assert "unfreeze-6" in {thread.name for thread in threading.enumerate()}
    assert_matches(results[0], ops.softmax(x @ normal(200, 200) * np.float32(0.1)))
    np.testing.assert_array_equal(results[1:], results[:1] * 2)
    with pytest.raises(uf.EngineError, match="positive"):
        uf.set_threads(0)


def test_cgroup_quotas_of_both_versions_and_of_parents(tmp_path):
    files = {"self": "0::/pod/job\n3:cpu:/old", "pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}
    files |= {"cpu/old/cpu.cfs_quota_us": "50000", "cpu/old/cpu.cfs_period_us": "100000"}
    files |= {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_limits(tmp_path / "self", tmp_path)) == [1, 3]
    assert cgroup_limits(tmp_path / "absent", tmp_path) == []


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers on this platform")
def test_an_interrupt_ends_a_long_step_before_its_update():
    graph = uf.Graph()
    y, w = graph.placeholder("x", "float32", (None, 512)), graph.parameter("w", np.eye(512, dtype=np.float32))
    for _ in range(30):
        y = y @ w
    trainer, feeds = uf.Trainer(ops.mean(y), uf.optim.SGD(lr=1), "compiled"), {"x": normal(8192, 512)}
    trainer.explain(feeds)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(feeds)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_matches(w.value, np.eye(512, dtype=np.float32))


@pytest.mark.parametrize("size", [2**20, 2**21, 2**31])
def test_a_size_that_would_overflow_is_refused(size):
    graph = uf.Graph()
    n = ops.size(graph.placeholder("x", "float32", (0, None)), 1)
    cube = ops.sum(ops.broadcast_to(graph.placeholder("y", "float32", (None,)), (n, n, n, 2)), axis=-1)
    with pytest.raises(uf.EngineError, match="fit in memory"):
        graph.run({"x": np.zeros((0, size)), "y": [1, 2]}, cube[0, 0], "compiled")

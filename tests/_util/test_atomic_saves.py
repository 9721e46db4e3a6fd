"""Whatever happens during a save, the old model or the new one is there, whole, and nothing else piles up."""

import errno
import io
import itertools
import json
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, run_in_onnxruntime
from unfreeze._util import atomic
from unfreeze.core import mapped
from unfreeze.formats import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, locks and permissions")
KINDS = {"onnx": "m.onnx", "external": "m.onnx", "ufz": "m.ufz", "fb": "m.fb", "array": "m.bin"}
NOBODY = 65534


def model(value):
    graph = uf.Graph()
    weights = (graph.parameter(name, np.full(4000, value, np.float32)) for name in "vw")
    graph.outputs = [(graph.placeholder("x", "float32", ()) * next(weights) + next(weights)).rename("y")]
    return graph


def save(kind, folder, value):
    if kind == "array":
        uf.nd4j.write_array(folder / KINDS[kind], np.full(4000, value, np.float32))
    else:
        model(value).save(folder / KINDS[kind], external_data=kind == "external" or None)
    return folder / KINDS[kind]


def value_in(path):
    """The one value of all weights."""
    if path.suffix == ".bin":
        arrays = uf.nd4j.read_array(path)
    else:
        graph = uf.load(path)
        arrays = [graph[name].value for name in "vw"]
    (value,) = np.unique(arrays)
    return value


def contents(folder):
    return {item.name: item.read_bytes() for item in folder.iterdir()}


def file_count(kind):
    return 1 + (kind == "external")


def in_a_child(task):
    """Forks, and gives what `task` gave or the error that it raised, as text; None if the child was killed."""
    reading, writing = os.pipe()
    if not (pid := _fork()):
        try:
            os.write(writing, json.dumps(task()).encode())
        except BaseException as error:
            os.write(writing, json.dumps(f"{type(error).__name__}: {error}").encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer) if answer else None


def _fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the threads of other tests, which are idle
        return os.fork()


def at_system_call(number, action):
    """Calls `action` just before that call of the operating system or of a file's method. Tells if it came."""
    calls, reached = itertools.count(), []

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ not in ("fspath", "urandom", "geteuid", "tell", "fileno", "close"):
            owner = getattr(function, "__self__", None)
            is_system = isinstance(owner, io.BufferedIOBase) or function.__module__ in ("posix", "fcntl", "io", "_io")
            if is_system and not function.__name__.startswith("_") and next(calls) == number:
                reached.append(function.__name__)
                action()

    sys.setprofile(watch)
    return reached


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=["EIO", "Ctrl-C"]
)
def test_any_system_call_may_fail(kind, error, tmp_path):
    def fail():
        raise error

    outcomes = set()
    for number in itertools.count():
        path = save(kind, tmp_path, 1)
        assert len(before := contents(tmp_path)) == file_count(kind)
        reached, message = at_system_call(number, fail), None
        try:
            save(kind, tmp_path, 2)
        except (uf.ModelFileError, KeyboardInterrupt) as caught:
            message = str(caught)
        finally:
            sys.setprofile(None)
        if not reached:
            break
        outcomes.add(value := value_in(path))
        if isinstance(error, OSError):
            assert value == (2 if message is None else 1), reached
            if message is not None:
                assert message == f"cannot save {str(path)!r}: Input/output error; the file that was there is unchanged"
                assert contents(tmp_path).items() >= before.items()
                assert not any(name.endswith(("partial", "data")) for name in contents(tmp_path).keys() - before)
    assert outcomes == {1, 2}


@pytest.mark.parametrize("kind", ["external", "ufz"])
def test_a_kill_at_any_point_leaves_a_model_and_the_next_save_clears_up(kind, tmp_path):
    outcomes, leftovers = set(), 0
    for number in itertools.count():
        path = save(kind, tmp_path, 1)
        assert len(contents(tmp_path)) == file_count(kind)

        def killed(number=number):
            at_system_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            return save(kind, tmp_path, 2).name

        if in_a_child(killed) is not None:
            break
        outcomes.add(value_in(path))
        leftovers += len(contents(tmp_path)) > file_count(kind)
    assert outcomes == {1, 2}
    assert leftovers


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk(kind, tmp_path):
    import resource

    save(kind, tmp_path, 1)
    before = contents(tmp_path)
    for room in (0, 100, 5000):

        def cramped(room=room):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            save(kind, tmp_path, 2)

        assert in_a_child(cramped).endswith("File too large; the file that was there is unchanged")
        assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_read_only_folder(kind):
    def as_a_user():
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        assert value_in(path) == 1
        save(kind, folder, 2)

    with tempfile.TemporaryDirectory() as name:  # not `tmp_path`, which other users cannot reach
        path = save(kind, folder := Path(name), 1)
        before = contents(folder)
        value_in(path)  # imports the reader, while that is allowed
        for item in folder.iterdir():
            item.chmod(0o666)
        folder.chmod(0o555)
        assert in_a_child(as_a_user) == (
            f"ModelFileError: cannot save {str(path)!r}: Permission denied, as saving needs to write to its folder; "
            "the file that was there is unchanged"
        )
        assert contents(folder) == before


def test_each_file_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    save("external", tmp_path, 1)
    steps, replace, unlink = [], Path.replace, Path.unlink
    monkeypatch.setattr(os, "fsync", lambda it: steps.append("folder" if os.path.isdir(it) else "file"))
    monkeypatch.setattr(Path, "replace", lambda old, new: (steps.append(new.suffix), replace(old, new)))
    monkeypatch.setattr(
        Path, "unlink", lambda it, **kw: (steps.extend(["-" + it.suffix] * it.exists()), unlink(it, **kw))
    )
    save("external", tmp_path, 2)
    assert steps == ["file", ".data", "folder", "file", ".onnx", "folder", "-.data", "-.lock"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_permissions_and_owner_are_kept(kind, mode, tmp_path):
    (path := save(kind, tmp_path, 1)).chmod(mode)
    owner = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.geteuid(), path.stat().st_gid)
    os.chown(path, *owner)
    assert value_in(save(kind, tmp_path, 2)) == 2
    found = [item.stat() for item in tmp_path.iterdir()]
    assert {(stat.S_IMODE(item.st_mode), item.st_uid, item.st_gid) for item in found} == {(mode, *owner)}


def test_a_new_file_follows_the_umask(tmp_path):
    assert in_a_child(lambda: (os.umask(0o027), save("ufz", tmp_path, 1).stat().st_mode & 0o777)[1]) == 0o640


@pytest.mark.parametrize("kind", KINDS)
def test_a_link_stays_and_what_it_points_to_is_replaced(kind, tmp_path):
    (store := tmp_path / "store").mkdir()
    (links := tmp_path / "links").mkdir()
    (link := links / KINDS[kind]).symlink_to(real := store / f"real{link.suffix}")
    for value in (1, 2):  # the first time it points to nothing yet
        save(kind, links, value)
        assert link.is_symlink()
        assert value_in(link) == value_in(real) == value
        assert len(os.listdir(store)) == len(os.listdir(links)) == file_count(kind)
    if kind == "external":
        assert run_in_onnxruntime(link, {"x": np.ones((), np.float32)})[0].max() == 4
        model(3).save(real, external_data=True)
        assert value_in(link) == 3


def test_a_blob_of_a_hub_cache_is_never_overwritten(tmp_path):
    (tmp_path / "blobs").mkdir()
    blob = save("onnx", tmp_path, 1).rename(tmp_path / "blobs" / ("a" * 64))
    (tmp_path / "m.onnx").symlink_to(blob)
    assert (value_in(save("onnx", tmp_path, 2)), value_in(blob)) == (2, 1)


def test_what_is_not_a_file_is_left_alone(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link.ufz").symlink_to("pipe")
    (tmp_path / "folder.ufz").mkdir()
    (tmp_path / "loop.ufz").symlink_to("loop.ufz")
    causes = {"link": "a pipe", "folder": "a folder", "loop": "links", "no/where": "No such", "\0": "not the name"}
    for name, cause in causes.items():
        with pytest.raises(uf.ModelFileError, match=f"{cause}.*nothing was written"):
            model(1).save(tmp_path / f"{name}.ufz")
    assert (tmp_path / "pipe").is_fifo()
    assert len(os.listdir(tmp_path)) == 4


def test_the_longest_name_can_be_saved(tmp_path):
    model(1).save(path := tmp_path / f"{'é' * 125}.ufz")
    assert value_in(path) == 1


@pytest.mark.parametrize("backup", [shutil.copy, shutil.move])
def test_a_backup_keeps_its_data_file(backup, tmp_path):
    backup(save("external", tmp_path, 1), tmp_path / "m.onnx.bak")
    for value in (2, 3):
        assert value_in(save("external", tmp_path, value)) == value
    assert (value_in(tmp_path / "m.onnx.bak"), len(contents(tmp_path))) == (1, 4)


def test_a_journal_cannot_name_other_files(tmp_path):
    (precious := tmp_path / "notes.txt").write_text("mine")
    atomic.Save(tmp_path / "m.ufz")._journal_path.write_bytes(b"notes.txt\0../" + os.fsencode(precious))
    save("ufz", tmp_path, 1)
    assert contents(tmp_path).keys() == {"m.ufz", "notes.txt"}


def test_a_reader_between_the_model_and_its_data_gets_the_new_pair(tmp_path, monkeypatch):
    path, companion = save("external", tmp_path, 1), files.companion

    def after_a_save(*arguments):
        monkeypatch.setattr(files, "companion", companion)
        save("external", tmp_path, 2)
        return companion(*arguments)

    monkeypatch.setattr(files, "companion", after_a_save)
    assert value_in(path) == 2


def test_saves_to_one_path_take_turns(tmp_path):
    path = save("external", tmp_path, 0)
    threads = [
        threading.Thread(target=lambda start=start: [save("external", tmp_path, (start + n) % 3) for n in range(15)])
        for start in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert value_in(path) in (0, 1, 2)
    assert len(contents(tmp_path)) == 2


def test_a_signal_handler_may_save_during_a_save(tmp_path):
    with atomic.replacing(path := tmp_path / "m.ufz") as file:
        file.write(save("ufz", tmp_path, 1).read_bytes())
    assert (value_in(path), len(contents(tmp_path))) == (1, 1)


def weights_file(folder):
    return max(folder.iterdir(), key=lambda item: item.stat().st_size)


@pytest.mark.parametrize("kind", ["external", "ufz"])
def test_a_mapped_graph_outlives_saves_over_its_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST_MAPPED", 1)
    graph = uf.load(path := save(kind, tmp_path, 1))
    assert mapped.files_behind([graph["w"]._array])
    for engine in ENGINES:
        graph.save(path, external_data=kind == "external" or None)
        assert value_in(path) == 1
        save(kind, tmp_path, 5)
        assert set(graph.run({"x": 1}, engine=engine)["y"]) == {2}


@pytest.mark.parametrize("kind", ["external", "ufz"])
@pytest.mark.parametrize("kept", [0, 1], ids=["cut off", "rewritten"])
def test_a_mapped_file_that_someone_writes_to_is_an_error_and_not_a_crash(kind, kept, tmp_path, monkeypatch):
    small = uf.load(path := save(kind, tmp_path, 1))
    os.utime(file := weights_file(tmp_path), (0, 0))  # as the clock of a file system may tick slowly
    monkeypatch.setattr(mapped, "SMALLEST_MAPPED", 1)
    graph = uf.load(path)
    graph.run({"x": 1}, engine="compiled")
    file.write_bytes(bytes(file.stat().st_size * kept))
    uses = [
        *(lambda engine=engine: graph.run({"x": 1}, engine=engine) for engine in ENGINES),
        lambda: graph.gradients({"x": 1}, "y", "x"),
        lambda: graph.explain({"x": 1}),
        lambda: graph["w"].value,
        lambda: graph.save(tmp_path / "other.fb"),
        lambda: graph.copy().run({"x": 1}),
        lambda: graph.astype("float64").run({"x": 1}),
        lambda: (graph.unfreeze(), uf.Trainer(uf.ops.sum(graph["y"]), uf.optim.SGD(0.1)).step({"x": 1})),
    ]
    for number, use in enumerate(uses):
        assert f"{str(file)!r} was written to after it was loaded" in str(in_a_child(use)), number
    assert set(small.run({"x": 1})["y"]) == {2}


def test_onnx_holds_no_initializer_that_nothing_reads(tmp_path):
    graph = uf.Graph()
    x, model_only = graph.placeholder("x", "float32", (6,)), graph.parameter("like", np.ones((2, 3), np.float32))
    y = uf.ops.reshape(x * graph.parameter("w", np.ones(6, np.float32)), uf.ops.shape(model_only))
    graph.save(tmp_path / "m.onnx", [y, graph.constant("given", np.float32([7]))])
    written = onnx.load(tmp_path / "m.onnx").graph
    read = {name for node in written.node for name in node.input} | {"given"}
    assert {"w", "given"} <= {item.name for item in written.initializer} <= read - {"like"}
    assert run_in_onnxruntime(tmp_path / "m.onnx", {"x": np.ones(6, np.float32)})[0].shape == (2, 3)

"""The files and results that `record.py` and `record_old.py` wrote."""

import functools
import io
import zipfile
from pathlib import Path

import numpy as np

import unfreeze as uf


@functools.cache
def members(source):
    with zipfile.ZipFile(Path(__file__).parents[2] / f"data/keras_{source}.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def unpack(folder, source, name):
    (path := folder / name).write_bytes(members(source)[name])
    return path


def load(folder, source, name):
    return uf.load(unpack(folder, source, name))


def arrays_of(source, name):
    return dict(np.load(io.BytesIO(members(source)[f"{name.partition('.')[0]}.npz"])))


def numbered(arrays, key):
    return [arrays[f"{key}{place}"] for place in range(sum(name.rstrip("0123456789") == key for name in arrays))]


def feeds_of(graph, arrays):
    return dict(zip((item.name for item in graph.inputs), numbered(arrays, "in"), strict=True))


def assert_close(got, wanted, what=""):
    assert np.shape(got) == np.shape(wanted), what
    np.testing.assert_allclose(got, wanted, 0, 1e-6 + 1e-4 * np.abs(wanted).max(initial=0), err_msg=what)


def assert_gives(graph, feeds, wanted):
    for (name, got), array in zip(graph.run(feeds, engine="reference").items(), wanted, strict=True):
        assert_close(got, array, name)

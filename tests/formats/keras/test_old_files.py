"""Keras 1, and Keras 2 on Theano, against what those computed."""

import warnings

import pytest

import unfreeze as uf
from tests.formats.keras.recorded import arrays_of, assert_gives, feeds_of, load, numbered, unpack

NAMES = ["images_1", "sequences_1", "vectors_1", "branches_1", "images_2", "sequences_2", "frames_2"]


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_writing_back(tmp_path, name):
    graph, arrays = uf.keras.load(unpack(tmp_path, "old", f"{name}.h5"), backend="theano"), arrays_of("old", name)
    feeds = feeds_of(graph, arrays)
    assert_gives(graph, feeds, numbered(arrays, "out"))
    for weight in graph.unfreeze():
        weight.value = weight.value * 0.5
    graph.save(tmp_path / "tuned.h5")
    assert_gives(uf.keras.load(tmp_path / "tuned.h5", backend="theano"), feeds, graph.run(feeds).values())


def test_keras_2_records_its_back_end(tmp_path):
    graph, arrays = load(tmp_path, "old", "images_2.h5"), arrays_of("old", "images_2")
    assert_gives(graph, feeds_of(graph, arrays), numbered(arrays, "out"))


def test_the_guess_at_keras_1s_back_end_is_told_where_it_matters(tmp_path):
    with pytest.warns(UserWarning, match="taken to be from theano; state the other"):
        graph, arrays = load(tmp_path, "old", "images_1.h5"), arrays_of("old", "images_1")
    assert_gives(graph, feeds_of(graph, arrays), numbered(arrays, "out"))
    with warnings.catch_warnings(action="error"):
        load(tmp_path, "old", "vectors_1.h5")

"""Runs the examples that need no network."""

import runpy
from pathlib import Path

import pytest

import unfreeze as uf


@pytest.mark.parametrize("name", ["finetune_tensorflow", "from_nothing"])
def test_an_example_learns_and_saves(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))
    assert names["accuracy"] > 0.9
    assert len(uf.load(names["OUTPUT"]).inputs) == 1

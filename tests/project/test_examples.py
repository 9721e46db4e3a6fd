"""Runs the examples that need no network."""

import runpy

import pytest

import unfreeze as uf
from tests import ROOT


@pytest.mark.parametrize("name", ["finetune_tensorflow", "from_nothing"])
def test_an_example_learns_and_saves(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert names["accuracy"] > 0.9
    assert len(uf.load(names["OUTPUT"]).inputs) == 1

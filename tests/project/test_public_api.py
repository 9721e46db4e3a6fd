"""The public interface is the recorded one, and the tool that records it tells a break from an addition."""

import runpy
import subprocess
import sys

import pytest

from tests import ROOT

TOOL = ROOT / "tools" / "public_api.py"
tool = runpy.run_path(str(TOOL))


def run_tool(*arguments):
    """In a process of its own, where no other test has defined an op."""
    return subprocess.run([sys.executable, TOOL, *arguments], text=True, capture_output=True)


def test_the_interface_is_the_recorded_one():
    result = run_tool("--check")
    if result.returncode:
        pytest.fail(result.stderr, pytrace=False)


def test_a_break_is_named_and_never_recorded(tmp_path):
    record = tmp_path / "record.txt"
    text = tool["RECORD"].read_text() + "unfreeze.Graph.thaw: method (self)\n"
    record.write_text(text)
    result = run_tool("--record", record)
    assert result.returncode == 1
    assert "removed: unfreeze.Graph.thaw" in result.stderr
    assert record.read_text() == text


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("function (a)", "function (a, b=1)", False),
        ("function (a, *, c=1)", "function (a, b=1, *, d=2, c=1)", False),
        ("(x: operand)", "(x: operand, y: operand = None)", False),
        ("read-only attribute", "attribute", False),
        ("function (a)", "function (a, b)", True),
        ("function (a)", "function (a, *, b)", True),
        ("function (a)", "function (b)", True),
        ("function (a)", "function (a, /)", True),
        ("function (a=1)", "function (a=2)", True),
        ("function (a=1)", "function (*, a=1)", True),
        ("function (a=1, b=2)", "function (b=2, a=1)", True),
        ("function (a, *, b=1)", "function (a)", True),
        ("function (*rest)", "function (a=1, *rest)", True),
        ("method (self)", "read-only attribute", True),
        ("(x: operand, axis=0)", "(x: operand, axis: operand = 0)", True),
        ("attribute", "read-only attribute", True),
        ("integer, default 0", "integer, default 1", True),
    ],
)
def test_a_change_is_a_break_or_an_addition(old, new, breaks):
    assert list(map(len, tool["differences"]({"name": old}, {"name": new}))) == [breaks, not breaks]


def test_a_new_option_breaks_an_old_command_only_if_it_is_required():
    recorded = {"$ unfreeze run": "command"}
    new = {"$ unfreeze run --a": "text", "$ unfreeze run --b": "text, required", "$ unfreeze go --c": "text, required"}
    breaks, additions = tool["differences"](recorded, recorded | new)
    assert (breaks, len(additions)) == (["new: $ unfreeze run --b: text, required"], 2)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, unfreeze; print(sorted({'numpy', 'onnx', 'llvmlite', 'unfreeze.ops'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

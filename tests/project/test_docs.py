"""Every code block of the manual runs, and every link leads somewhere.

A page's blocks run in order in one empty folder, so that a later one may use what an earlier one made.
"""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests import ROOT
from tests.formats.tflite import cases as lite_cases
from tests.formats.tflite import lite_files
from tests.project import manual_files
from tests.support.command_line import call
from unfreeze.formats.keras import rules as keras_rules

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.DOTALL | re.MULTILINE)

RUN_BY_CI = {
    "make lint": "make lint",
    "make test": "make test",
    "make docs": "make docs",
    "make package": "make package",
    "pip install .": "make package",
    "pip install '.[hub,text]'": "make package",
    "pytest tests/engine/test_random_graphs.py": "make test",
}
"""Commands that another line of .ci/run stands for."""
EXEMPT = {
    "make frameworks": "downloads PyTorch and JAX",
    "pip install '.[cuda": "downloads NVIDIA's libraries, which are of use only with a GPU",
    "pip install -e '.[benchmark]' timm": "downloads PyTorch, JAX and OpenVINO",
    "python tools/compare_models.py": "downloads and exports gigabytes of models",
    "python tools/random_graphs.py --count": "is a run far longer than CI's; `--show` runs one of its graphs here",
}
"""The starts of the commands that CI does not run, and why."""

GENERIC_OP_TESTS = """
import pathlib
from tests.formats.onnx import test_onnx_export_of_ops
from tests.ops import samples, test_ops
assert [item.name for item in samples.SAMPLES[-2:]] == ["soft_cap", "isru"]
for item in samples.SAMPLES[-2:]:
    for name in ("on_arrays", "inferred_types", "compiled", "first_and_second_derivatives", "compiled_gradients"):
        getattr(test_ops, f"test_{name}")(item)
    test_onnx_export_of_ops.test_values(item, pathlib.Path.cwd())
    test_onnx_export_of_ops.test_gradients(item, pathlib.Path.cwd())
"""


def commands(code):
    return [line.partition("  #")[0].strip() for line in code.replace("\\\n", " ").splitlines()]


def run_python(*arguments):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def run_command(line):
    if line in RUN_BY_CI or line.startswith(tuple(EXEMPT)):
        return
    command, _, status = line.partition(" || test $? = ")
    program, *arguments = shlex.split(command)
    assert program in ("python", "unfreeze"), f"list {line!r} in RUN_BY_CI or EXEMPT, or teach this test to run it"
    if program == "python":
        run_python(ROOT / arguments[0], *arguments[1:])
    else:
        assert call(*arguments, status=int(status or 0)).output  # in this process, which saves the start-up


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```" in text])
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(PAGES[page])
    if any("hf://" in code for _, code in blocks):
        monkeypatch.setitem(sys.modules, "huggingface_hub", manual_files.hub())
    if page.startswith("docs/how-to/finetune"):
        manual_files.flowers_and_photos()
        manual_files.data_of_tasks()
    if page == "docs/how-to/quantization.md":
        manual_files.float_model_and_examples()
    if page == "docs/how-to/language.md":
        manual_files.decoder_and_chats()
    if page == "docs/how-to/tflite.md":
        manual_files.flowers_and_photos()
        lite_files.classifier("int8").save(tmp_path / "classifier.tflite")
        lite_cases.build("variable").save(tmp_path / "stream.tflite")
    if page == "docs/how-to/keras.md":
        monkeypatch.setitem(keras_rules.USER_RULES, "Scale", None)  # so that it is taken out again
        manual_files.keras_models()
    python = "".join(code for language, code in blocks if language == "python")
    assert not python or "assert " in python
    if page == "docs/how-to/frameworks.md":  # tests/interop/with_frameworks.py runs it
        return
    if page == "CONTRIBUTING.md":  # it adds to the catalogue, which other tests must not see
        run_python("-W", "error", "-c", python + GENERIC_OP_TESTS)
        blocks = [block for block in blocks if block[0] != "python"]
    names = {"__name__": "example"}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "sh":
            for line in commands(code):
                run_command(line)


def test_no_block_is_out_of_the_tests_sight():
    for page, text in PAGES.items():
        assert {language for language, _ in BLOCK.findall(text)} <= {"python", "sh", "text"}, (
            page
        )  # text is a diagram, or output
        assert not re.search(r"```|~~~|\n\n {4}", BLOCK.sub("", text)), f"{page} has an open or indented block"


def test_the_commands_that_are_not_run_here_are_real():
    shown = [
        line for text in PAGES.values() for kind, code in BLOCK.findall(text) if kind == "sh" for line in commands(code)
    ]
    assert set(RUN_BY_CI) <= set(shown)
    assert set(RUN_BY_CI.values()) <= set((ROOT / ".ci" / "run").read_text().splitlines())
    assert [start for start in EXEMPT if not any(line.startswith(start) for line in shown)] == []
    project = (ROOT / "pyproject.toml").read_text()
    for extras in re.findall(r"(?:'\.|unfreeze)\[([\w,-]+)\]", "".join(PAGES.values())):
        assert all(f"\n{extra} = [" in project for extra in extras.split(",")), extras


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", PAGES[page]))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_scripts_and_tests_that_the_manual_names_exist():
    pattern = r"(?<![\w/])(?:benchmarks|examples|tests|tools)/[\w/.]*\w"
    named = {(page, path) for page, text in PAGES.items() for path in re.findall(pattern, text)}
    assert sorted((page, path) for page, path in named if not (ROOT / path).exists()) == []


def test_the_readme_leads_to_every_page():
    assert {(ROOT / page).resolve() for page in PAGES if page != "README.md"} <= {
        path for path, _ in links("README.md")
    }

import re
from pathlib import Path

import pytest

PAGES = [page for page in sorted(Path(__file__).parent.parent.glob("docs/*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert " in code
    exec(compile(code, page.name, "exec"), {"__name__": "example"})

import runpy

import pytest

from tests import ROOT

pytest.importorskip("grimp")


@pytest.mark.parametrize(("last_line", "is_circle"), [("pass", False), ("from ring import a", True)])
def test_a_circle_is_found_even_inside_a_function(tmp_path, monkeypatch, last_line, is_circle):
    (package := tmp_path / "ring").mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("from ring import b")
    (package / "b.py").write_text(f"def later():\n    {last_line}")
    monkeypatch.syspath_prepend(tmp_path)
    found = runpy.run_path(str(ROOT / "tools" / "import_circles.py"))["circle"]("ring")
    assert set(found or ()) == ({"ring.a", "ring.b"} if is_circle else set())

"""A MkDocs hook. The site holds only docs/, so a link to another file of the repository becomes that file's path."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def on_page_markdown(markdown, page, **_):
    def replaced(link):
        target = (Path(page.file.abs_src_path).parent / link[2].partition("#")[0]).resolve()
        if target.is_relative_to(ROOT / "docs") or not target.exists():
            return link[0]
        return f"{link[1]} (`{target.relative_to(ROOT).as_posix()}`)"

    return re.sub(r"\[([^\]]+)\]\((\.\./[^)\s]+)\)", replaced, markdown)

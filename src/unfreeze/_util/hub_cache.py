"""The layout of Hugging Face's cache.

`REPOSITORY/snapshots/REVISION/FILE` links to `REPOSITORY/blobs/HASH`. That may link on to `blobs/XX/HASH` beside the
repositories, which all of them share.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

_BLOB = re.compile(r".*/blobs/(?:[0-9a-f]{2}/)?(?:[0-9a-f]{40}|[0-9a-f]{64})", re.DOTALL)
_MOST_LINKS = 40


def link_chain(path: Path) -> list[Path]:
    """`path`, what it links to, what that links to, and so on. Links among their folders are followed too."""
    chain = [Path(os.path.realpath(path.parent), path.name)]
    while os.path.islink(chain[-1]) and len(chain) <= _MOST_LINKS:
        target = chain[-1].parent / os.readlink(chain[-1])
        chain.append(Path(os.path.realpath(target.parent), target.name))
    return chain


def is_blob(path: Path) -> bool:
    return bool(_BLOB.fullmatch(path.as_posix()))


def blob_folders(path: Path) -> list[Path]:
    """Those that the files of a snapshot link into. There are none if `path` is in no snapshot."""
    for folder in path.parents:
        if folder.name == "snapshots" and re.fullmatch(r"[a-z]+--.+", folder.parent.name):
            return [Path(os.path.realpath(owner / "blobs")) for owner in (folder.parent, folder.parent.parent)]
    return []

"""Object code on disk. A missing, damaged or unwritable entry only means compiling again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("UNFREEZE_CACHE_DIR"):
        return Path(chosen)
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache") / "unfreeze"
    )


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    seal, code = entry[:32], entry[32:]
    return code if seal == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=directory(), suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(partial, directory() / key)
        finally:
            Path(partial).unlink(missing_ok=True)

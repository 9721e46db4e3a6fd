"""Names the file in whatever goes wrong while it is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unfreeze._util.errors import ModelFileError, UnsupportedOpError


@contextmanager
def reading(path: Path, what: str = "a SameDiff file") -> Iterator[None]:
    refusal = f"cannot read {str(path)!r} as {what}"
    try:
        yield
    except UnsupportedOpError as error:
        raise UnsupportedOpError(f"{refusal}: {error}", error.ops) from None
    except OSError as error:
        raise ModelFileError(f"{refusal}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{refusal}: it is damaged, as the text {error.object[:60]!r} is not UTF-8") from None
    except ValueError as error:
        raise ModelFileError(f"{refusal}: {error}") from error

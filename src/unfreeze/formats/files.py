"""How every reader opens a model's files, and how whatever goes wrong comes to name the file."""

from __future__ import annotations

import errno
import os
import stat
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from unfreeze._util import collector, hub_cache, limits
from unfreeze._util.errors import ModelFileError, UnfreezeError
from unfreeze.core.op import remembering_types

MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
"""What Python and NumPy raise for a value that no check of ours foresaw."""
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_CHUNK_SIZE, _HEAD_SIZE = 2**20, 4096


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"expected the path of a model file, got {type(path).__name__}")
    return Path(path)


def open_file(path: Path) -> BinaryIO:
    """Refuses a pipe or a device, which could block or never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EINVAL, f"{path.name!r} is a pipe or a device, and not a file")
    limits.note_file((status.st_dev, status.st_ino), status.st_size)
    return path.open("rb")


def read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read()


def head_of(path: Path) -> bytes:
    """Enough to tell a format by. A folder has none."""
    if path.is_dir():
        return b""
    with open_file(path) as file:
        return file.read(_HEAD_SIZE)


def zip_members(path: Path, head: bytes) -> list[str]:
    """Empty if the file is not a whole zip."""
    if not head.startswith(b"PK"):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return []


def companion(model: Path, location: str, what: str) -> Path:
    """A file that the file `model` names. Raises ValueError unless it is in the model's folder, links followed.

    If the model is itself a link, the folder of what it links to counts as well, and so do the blobs of a hub's cache.
    """
    parts = PurePosixPath(location.replace("\\", "/"))
    if not location or parts.is_absolute() or Path(location).drive or ".." in parts.parts:
        raise ValueError(f"expected {what} inside the model's folder, got {location!r}")
    chain = hub_cache.link_chain(model)
    folders = [link.parent for link in chain if link in (chain[0], chain[-1]) or hub_cache.blob_folders(link)]
    allowed = [*folders, *(folder for link in chain for folder in hub_cache.blob_folders(link))]
    for folder in folders:
        real = Path(os.path.realpath(folder / parts))
        if not any(map(real.is_relative_to, allowed)):
            raise ValueError(
                f"expected {what} inside the model's folder, but {location!r} links to {real}; "
                "if you trust it, put a copy or a hard link in its place"
            )
        if real.exists():
            if not real.is_file():
                raise ValueError(f"expected {what} in a file, but {location!r} is a folder, a pipe or a device")
            return real
    raise ValueError(f"expected {what} in {str(model.parent / parts)!r}, which is missing")


def unpacked(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """A member in pieces, never more of it than the zip declares. The last piece compares the checksum."""
    info = archive.getinfo(name)
    limits.reserve(info.file_size, f"unpacking {name}")
    if info.flag_bits & 1:
        raise zipfile.BadZipFile("it is encrypted")
    try:
        with archive.open(info) as member:
            assert isinstance(member, zipfile.ZipExtFile)
            # Of the other methods zipfile unpacks all that it reads at once, and 40 bytes of bzip2 can hold 45 MB.
            member.MIN_READ_SIZE = size = _CHUNK_SIZE if info.compress_type in _BOUNDED_METHODS else 256
            while chunk := member.read1(size):
                yield chunk
    except Exception as error:
        # Each decompressor has an exception of its own, and bzip2's is an OSError without a number.
        is_damage = type(error).__name__ in ("error", "LZMAError", "ZstdError", "EOFError", "NotImplementedError")
        if is_damage or (isinstance(error, OSError) and error.errno in (None, errno.EINVAL)):
            raise zipfile.BadZipFile(str(error) or "it ends too soon") from None
        raise


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Holds a reader to the limits, and puts `name` in the errors that it has not explained itself."""
    refusal = f"cannot read {name}"
    try:
        with limits.enforced(), collector.paused(), remembering_types():
            yield
    except ModelFileError:
        raise
    except UnfreezeError as error:
        raise ModelFileError(f"{refusal}: {error}") from None
    except RecursionError:
        raise ModelFileError(
            f"{refusal}: it nests more deeply than Python's limit of {sys.getrecursionlimit()} calls allows; "
            "if you trust the file, raise that with sys.setrecursionlimit"
        ) from None
    except MemoryError as error:
        raise ModelFileError(f"{refusal}: there is not enough memory{f' ({error})' if str(error) else ''}") from None
    except OSError as error:
        raise ModelFileError(f"{refusal}: {error.strerror or error}") from error
    except MISFITS as error:
        raise ModelFileError(f"{refusal}: it is inconsistent ({type(error).__name__}: {error})") from error

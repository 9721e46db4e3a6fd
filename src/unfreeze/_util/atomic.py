"""Replaces a file, and the data file that it names, so that they are whole whenever the process stops.

New content goes to a hidden file, which is flushed to disk and then renamed. A data file gets a name of its own, so
that renaming the model switches both. A journal beside the target lists what may have to be removed. Its lock makes
saves to one path take turns, and the next save clears up after one that was killed.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import stat
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from unfreeze._util import hub_cache
from unfreeze._util.errors import ModelFileError

_IS_POSIX = os.name == "posix"
"""Elsewhere saves do not take turns, and a file has no owner or mode to keep."""
if _IS_POSIX:
    import fcntl

_CHUNK_SIZE = 2**22
_LARGEST_COPY = 2**28
"""Bytes. A model whose weights are in a data file is smaller than this."""
_in_progress: set[tuple[int, Path]] = set()


class Save:
    """`target` is the file that is replaced: `path`, or what that links to."""

    def __init__(self, path: Path) -> None:
        self.path, self.target = path, _behind_links(path)
        name = self.target.name
        self._stem = f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}"
        self._partial = re.compile(rf"{re.escape(self._stem)}\.[0-9a-f]{{16}}\.partial")
        self._data = re.compile(rf"{re.escape(name)}\.[0-9a-f]{{16}}\.data")
        self._journal_path = self.target.with_name(f"{self._stem}.lock")
        self._journal: int | None = None
        self._noted: set[str] = set()
        self._former: os.stat_result | None = None

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Waits for other saves to the target, and clears up after them and after this one."""
        # A signal handler that saves must not wait for the save that it interrupted.
        is_outermost = (key := (threading.get_ident(), self.target)) not in _in_progress
        try:
            _in_progress.add(key)
            self._begin(takes_turn=is_outermost)
            yield
        finally:
            if is_outermost:
                _in_progress.discard(key)
            self._end()

    def _begin(self, takes_turn: bool) -> None:
        with suppress(FileNotFoundError):
            self._former = self.target.stat()
            if not stat.S_ISREG(self._former.st_mode):
                kind = "a folder" if stat.S_ISDIR(self._former.st_mode) else "a pipe or a device"
                raise OSError(errno.EINVAL, f"it is {kind}, and not a file")
        self._journal = _locked(self._journal_path) if takes_turn and _IS_POSIX else None
        if self._journal is not None:
            names = os.fsdecode(os.read(self._journal, _CHUNK_SIZE)).split("\0")
            self._noted = {name for name in names if self._partial.fullmatch(name) or self._data.fullmatch(name)}
            self._clear_up()  # first, as the disk may need the room

    def _note(self, name: str) -> None:
        self._noted.add(name)
        if self._journal is not None:
            os.write(self._journal, b"\0" + os.fsencode(name))

    @contextmanager
    def _writing(self, destination: Path) -> Iterator[BinaryIO]:
        partial = self.target.with_name(f"{self._stem}.{secrets.token_hex(8)}.partial")
        self._note(partial.name)
        mode = 0o666 if self._former is None else 0o600
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            if self._former is not None and _IS_POSIX:
                _copy_permissions(self.target, self._former, file.fileno())
            os.fsync(file.fileno())
        partial.replace(destination)
        _flush_folder(destination.parent)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """The target's new content. It takes the place of the old at the end."""
        with self._writing(self.target) as file:
            yield file

    @contextmanager
    def data_file(self, digest: str) -> Iterator[tuple[str, BinaryIO]]:
        """A file beside the target, and its name. It stays only if the target comes to mention that name."""
        self._note(name := f"{self.target.name}.{digest[:16]}.data")
        with self._writing(data := self.target.with_name(name)) as file:
            yield name, file
        with suppress(OSError):  # other programs look for it beside a link to the model
            if not os.path.lexists(beside_link := self.path.with_name(name)):
                beside_link.symlink_to(os.path.relpath(data, self.path.parent.resolve()))

    def retire_data_files(self) -> None:
        """Those that the old target uses are removed at the end, unless something still does."""
        try:
            found = {name for name in os.listdir(self.target.parent) if self._data.fullmatch(name)}
            used = _mentioned(found, self.target)
        except OSError:
            return
        for name in used:
            self._note(name)

    def _unused_data(self) -> set[str]:
        """A copy of the model, such as a backup in the same folder, keeps its data alive."""
        unused = set(filter(self._data.fullmatch, self._noted))
        unused -= _mentioned(unused, self.target)
        for other in self.target.parent.iterdir() if unused else ():
            is_model = self.target.suffix.lower() in other.name.lower() and other.suffix not in (".data", ".partial")
            if is_model and other != self._journal_path and other.is_file() and other.stat().st_size <= _LARGEST_COPY:
                with suppress(PermissionError):
                    unused -= _mentioned(unused, other)
        return unused

    def _clear_up(self) -> bool:
        """Whether all is gone that should be. It goes by what is on disk, so it is right after any failure."""
        try:
            for name in filter(self._partial.fullmatch, self._noted):
                self.target.with_name(name).unlink(missing_ok=True)
            for name in self._unused_data():
                self.target.with_name(name).unlink(missing_ok=True)
                if (link := self.path.with_name(name)).is_symlink() and not link.exists():
                    link.unlink()
        except OSError:
            return False
        return True

    def _end(self) -> None:
        try:
            if self._clear_up() and self._journal is not None:
                with suppress(OSError):
                    self._journal_path.unlink()
        finally:
            if self._journal is not None:
                _release(self._journal)


@contextmanager
def saving(path: Path) -> Iterator[Save]:
    try:
        with (save := Save(path)).in_turn():
            yield save
    except OSError as error:
        advice = ", as saving needs to write to its folder" if error.errno in (errno.EACCES, errno.EROFS) else ""
        outcome = "the file that was there is unchanged" if os.path.isfile(path) else "nothing was written"
        raise ModelFileError(f"cannot save {str(path)!r}: {error.strerror or error}{advice}; {outcome}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to. `path` is either as it was or complete, and arrays mapped from it keep their values."""
    with saving(path) as save, save.file() as file:
        yield file


def _behind_links(path: Path) -> Path:
    if "\0" in str(path) or not path.name:
        raise OSError(errno.EINVAL, "that is not the name of a file")
    first, *targets = hub_cache.link_chain(path)
    # Revisions and repositories share a blob, so there the link is replaced.
    return first if any(map(hub_cache.is_blob, targets)) else Path(os.path.realpath(path))


def _mentioned(names: set[str], path: Path) -> set[str]:
    found: set[str] = set()
    if names:
        with suppress(FileNotFoundError), path.open("rb") as file:
            window = b""
            while chunk := file.read(_CHUNK_SIZE):
                window = window[-1024:] + chunk
                found.update(name for name in names if os.fsencode(name) in window)
    return found


def _locked(path: Path) -> int | None:
    """The open journal, once no other save has it. None if it is another user's, or cannot be opened."""
    while True:
        is_leftover = os.path.lexists(path)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        except OSError:
            return None  # if the folder is at fault, writing to it says so
        is_ours = False
        try:
            status = os.fstat(descriptor)
            is_foreign = is_leftover and status.st_uid != os.geteuid()
            if is_foreign or not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                return None
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:  # a file system without locks
                path.unlink(missing_ok=True)
                return None
            with suppress(FileNotFoundError):  # the save that we waited for has removed it
                if is_ours := os.path.samestat(status, path.stat()):
                    return descriptor
        finally:
            if not is_ours:
                _release(descriptor)


def _release(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has it too
    with suppress(OSError):
        os.close(descriptor)


def _flush_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy_permissions(source: Path, former: os.stat_result, descriptor: int) -> None:
    """As far as this user and this file system can."""
    for owner, group in ((-1, former.st_gid), (former.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(descriptor, "system.posix_acl_access", os.getxattr(source, "system.posix_acl_access"))
    with suppress(OSError):
        os.fchmod(descriptor, former.st_mode & 0o777)

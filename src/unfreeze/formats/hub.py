"""Files on the Hugging Face Hub, by their hf:// addresses."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from unfreeze._util.errors import ModelFileError
from unfreeze._util.extras import import_extra

_HUB = "hf://"
_HUB_FILE = re.compile(
    r"(?P<repository>hf://(?:(?:models|datasets|spaces)/)?[^/@]+/[^/@]+"
    r"(?:@(?:refs/(?:pr|convert|heads|tags)/)?+[^/]*+)?)/(?P<file>.+)"
)
"""A slash ends the revision, except in the Hub's own references such as `refs/pr/1`. Others spell it `%2F`."""
_REFUSALS = {
    "LocalEntryNotFoundError": "the Hub cannot be reached, and the file is not in the cache",
    "GatedRepoError": "the repository is gated; ask for access on the Hub, and run `hf auth login`",
    "RepositoryNotFoundError": "there is no such repository; for a private one, run `hf auth login`",
    "RevisionNotFoundError": "the repository has no such revision",
    "EntryNotFoundError": "the repository has no such file",
}
"""By the name of the Hub's exception, the most specific first."""


def hub_parts(source: str) -> tuple[str, PurePosixPath]:
    """The address of the repository, with its revision, and the file in it."""
    if (found := _HUB_FILE.fullmatch(source)) is None:
        raise ModelFileError(f"expected hf://owner/repo/file, got {source!r}")
    return found["repository"], PurePosixPath(found["file"])


def local_path(source: str) -> Path:
    """Downloads `hf://owner/repo/file` or `hf://owner/repo@revision/file`, and its weights, into the Hub's cache."""
    if not source.startswith(_HUB):
        return Path(source)
    from unfreeze.formats import writers

    repository, file = hub_parts(source)
    hub = import_extra("huggingface_hub", "hub", "downloading from the Hugging Face Hub")
    name, _, revision = repository.removeprefix(_HUB).partition("@")
    where = {"repo_id": name, "revision": unquote(revision) or None}
    if name.count("/") == 2:
        kind, _, name = name.partition("/")
        where |= {"repo_id": name, "repo_type": kind.removesuffix("s")}
    with _explaining_failure(hub, repr(source)):
        path = Path(hub.hf_hub_download(filename=str(file), **where))
        if file.name in ("saved_model.pb", "saved_model.pbtxt"):
            hub.snapshot_download(allow_patterns=glob.escape(str(file.parent / "variables")) + "/*", **where)
    format = writers().get(file.suffix.lower())
    if format is not None and format.data_files is not None:
        for location in format.data_files(path):
            with _explaining_failure(hub, f"{location!r}, which holds the weights of {source!r}"):
                hub.hf_hub_download(filename=str(file.parent / location), **where)
    return path


@contextmanager
def _explaining_failure(hub: Any, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # which HTTP library raises depends on the Hub's version
        causes = (cause for name, cause in _REFUSALS.items() if isinstance(error, getattr(hub.errors, name)))
        cause = next(causes, " ".join(str(error).split()) or type(error).__name__)
        answer = getattr(error.__cause__, "response", None)
        if isinstance(error, hub.errors.LocalEntryNotFoundError) and answer is not None:
            cause = f"the Hub answered with status {answer.status_code}, and the file is not in the cache"
        raise ModelFileError(f"cannot download {what}: {cause}") from error


def beside(model: str, name: str, levels: int = 1) -> str | None:
    """A file that was published with a model: in its folder, or at most `levels` above."""
    if model.startswith(_HUB):
        repository, file = hub_parts(model)
        sources = [f"{repository}/{folder / name}" for folder in file.parents]
    else:
        folders = Path(model).parents if len(Path(model).parents) > levels else Path(model).absolute().parents
        sources = [str(folder / name) for folder in folders[: levels + 1]]
    for source in sources:
        with suppress(ModelFileError):
            if local_path(source).is_file():
                return source
    return None

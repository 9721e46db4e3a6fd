"""Where a model or a tokenizer comes from: a path, or a file on the Hugging Face Hub."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import click

from unfreeze._util.errors import ModelFileError, UnsupportedOpError
from unfreeze._util.extras import import_extra
from unfreeze.cli.output import status

if TYPE_CHECKING:
    from unfreeze.api.graph import CutInputs, Graph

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

signature_option = click.option(
    "--signature", metavar="NAME", help="Which signature of a SavedModel or .tflite to open."
)


def load_model(source: str, signature: str | None = None, outputs: Sequence[str] = (), inputs: CutInputs = ()) -> Graph:
    """The whole model, or if that has unsupported ops, its part between `inputs` and `outputs`."""
    path = local_path(source)
    with status(f"Loading {path.name}"):
        from unfreeze.api.graph import load
        from unfreeze.finetune import description

        try:
            return load(path, signature=signature)
        except UnsupportedOpError:
            if not inputs and not outputs:
                raise
        graph = load(path, signature=signature, inputs=inputs, outputs=outputs)
        for key in (description.LABELS_KEY, description.TASK_KEY):  # they describe the whole model
            graph.metadata.pop(key, None)
        return graph


def has_signatures(source: str) -> bool:
    from unfreeze.formats import format_of

    return "signature" in format_of(local_path(source)).read_options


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

"""TensorFlow GraphDefs and SavedModels, read without TensorFlow."""

import re
from dataclasses import dataclass
from pathlib import Path

from unfreeze.core.origin import Origin
from unfreeze.formats.format import Format, lazy, starts

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_COMMENTS = rb"(?:\s|#[^\n]*\n)*"
TEXT_GRAPH = _COMMENTS + rb"(node|library|versions)\s*:?\s*[{<\[]"
_BINARY_GRAPH = rb"[\x0a\x12]" + _LENGTH + rb"\x0a|\x22" + _LENGTH + rb"\x08"


@dataclass(frozen=True, eq=False)
class TensorFlowOrigin(Origin):
    format = "tensorflow"

    producer: int = 0
    """The version of the GraphDef format."""


def _is_saved_model(path: Path, head: bytes) -> object:
    if path.is_dir():
        return any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))
    binary = rb"\x08\x01\x12" + _LENGTH + rb"[\x0a\x12]"
    return re.match(binary + b"|" + _COMMENTS + rb"(saved_model_schema_version|meta_graphs)\b", head)


GRAPH_DEF = Format(
    name="tensorflow",
    title="a TensorFlow graph",
    sniff=starts(TEXT_GRAPH + b"|" + _BINARY_GRAPH),
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:of_graph_def"),
    cuts=True,
    origin=TensorFlowOrigin.restored,
    translate_deferred=lazy(f"{__name__}.translation:translate_deferred"),
)
SAVED_MODEL = Format(
    name="saved_model",
    title="a SavedModel",
    sniff=_is_saved_model,
    read=lazy(f"{__name__}.saved_model:read"),
    outline=lazy(f"{__name__}.outline:of_saved_model"),
    cuts=True,
    read_options=("signature",),
)

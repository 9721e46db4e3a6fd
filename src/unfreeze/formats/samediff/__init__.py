"""SameDiff: the ND4J kernels by name, with their positional arguments."""

from dataclasses import dataclass, field
from typing import Any

from unfreeze.core.origin import Origin
from unfreeze.formats.format import Format, lazy, starts

_FLATBUFFER = rb"[\x08-\x7f]\0\0\0(?![A-Z]{3}|\0{4}\{)"  # one with no magic


@dataclass(frozen=True, eq=False)
class SameDiffOrigin(Origin):
    format = "samediff"

    losses: list[str] = field(default_factory=list)
    unchecked: dict[str, Any] = field(default_factory=dict)
    """The shapes that ND4J declared for placeholders. It never checks them, so its users feed other sizes."""


FORMAT = Format(
    name="samediff",
    title="a SameDiff file",
    sniff=starts(_FLATBUFFER + rb"|SDNB|PK\x03\x04.{26}[^\0]*?\.sdnb"),
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:outline"),
    cuts=True,
    write=lazy(f"{__name__}.writer:write"),
    extensions=(".fb",),
    holds_whole_graphs=True,
    origin=SameDiffOrigin.restored,
    translate_deferred=lazy(f"{__name__}.reader:translate_deferred"),
)

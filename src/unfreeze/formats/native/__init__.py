"""`.ufz`, the native format, which docs/reference/ufz.md describes."""

from pathlib import Path

from unfreeze.formats.files import zip_members
from unfreeze.formats.format import Format, lazy


def _is_native(path: Path, head: bytes) -> bool:
    """Also if it was cut off or packed anew."""
    if b"PK\x03\x04".startswith(head[:4]) and (head[30:38] == b"ufz.json" or path.suffix.lower() == ".ufz"):
        return not path.is_dir()
    return "ufz.json" in zip_members(path, head)


FORMAT = Format(
    name="ufz",
    title="a .ufz file",
    sniff=_is_native,
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:outline"),
    cuts=True,
    write=lazy(f"{__name__}.writer:write"),
    extensions=(".ufz",),
    holds_whole_graphs=True,
    holds_training_mode=True,
)

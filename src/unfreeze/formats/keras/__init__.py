"""Keras's .h5, .keras and JSON files, read and written back without Keras."""

import re
from pathlib import Path

from unfreeze.formats.files import zip_members
from unfreeze.formats.format import Format, lazy

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
"""The members of a .keras archive."""
_ARCHITECTURE = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(class_name|module|config|keras_version|backend)"')


def _is_keras(path: Path, head: bytes) -> object:
    if path.is_dir():
        return (path / CONFIG).is_file() and (path / WEIGHTS).is_file()
    if head.startswith(HDF5_MARK) or _ARCHITECTURE.match(head):
        return True
    members = zip_members(path, head)
    return CONFIG in members and any(name.startswith("model.weights.") for name in members)


FORMAT = Format(
    name="keras",
    title="a Keras model",
    sniff=_is_keras,
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:of_file"),
    read_options=("weights", "backend"),
    cuts=True,
    write=lazy(f"{__name__}.writer:write"),
    extensions=(".h5", ".hdf5", ".keras"),
    keeps_structure=True,
    origin=lazy(f"{__name__}.origin:KerasOrigin.restored"),
    training=lazy(f"{__name__}.training:stored_config"),
)

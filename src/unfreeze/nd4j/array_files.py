"""Files of one array, as `Nd4j.write` and `Nd4j.saveBinary` store them."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import as_path, loading, read_bytes


def read_array(path: str | os.PathLike[str]) -> Array:
    """The array in a file that `Nd4j.write` or `Nd4j.saveBinary` wrote."""
    from unfreeze.formats.importing.errors import explaining
    from unfreeze.formats.samediff.arrays import from_single

    name = f"{str(path)!r} as an ND4J array"
    with loading(name), explaining(name):
        return from_single(read_bytes(as_path(path)))


def write_array(path: str | os.PathLike[str], array: Any) -> None:
    """Stores numbers or bools for `Nd4j.read` or `Nd4j.readBinary`. A failed save leaves an old file whole."""
    from unfreeze.formats.samediff.arrays import to_single

    try:
        array = np.asarray(array)
        content = to_single(np.asarray(array, dtypes.as_dtype(array.dtype)))
    except ValueError as error:
        raise ModelFileError(f"cannot save {str(path)!r}: {error}") from None
    with replacing(as_path(path)) as file:
        file.write(content)

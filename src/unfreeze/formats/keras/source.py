"""What a Keras model's files hold, in one form for all the ways in which they are packed."""

from __future__ import annotations

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from unfreeze.core.dtypes import Array
from unfreeze.formats import files
from unfreeze.formats.keras import CONFIG, HDF5_MARK, METADATA, WEIGHTS, hdf5

Packing: TypeAlias = Literal["h5", "keras"]
OUR_METADATA = "unfreeze_metadata"
"""An attribute of an .h5 file, and a key of an archive's metadata. Keras passes over both."""
LAYER_GROUPS, OPTIMIZER_GROUP, OPTIMIZER_FOLDER = "model_weights", "optimizer_weights", "optimizer"
_WEIGHTS_BESIDE = ("{}.h5", "{}.weights.h5", "{}_weights.h5", "{}.hdf5", WEIGHTS, "weights.h5")


@dataclass
class Source:
    packing: Packing
    document: dict[str, Any]
    """The architecture, as the file has it."""
    version: tuple[int, ...]
    backend: str = ""
    compilation: dict[str, Any] = field(default_factory=dict)
    """The arguments of `compile`."""
    metadata: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    """The model's weights, by their paths in the HDF5 file."""
    groups: dict[str, list[str]] = field(default_factory=dict)
    """In an .h5 file, the paths of each outermost layer's weights."""
    optimizer_state: list[Array] = field(default_factory=list)
    is_multi_backend: bool = False
    """Whether it is from the Keras before 2.4 that stood apart from TensorFlow's, and had ways of its own."""

    @property
    def is_before_tensorflow_2(self) -> bool:
        return self.is_multi_backend or self.version < (2, 2, 4)


def whole_model(path: Path, weights: Path | None = None) -> bytes:
    """The bytes of an .h5 or .keras file. An unzipped archive, or JSON with a weights file, is packed into one."""
    if path.is_dir():
        present = [name for name in (CONFIG, METADATA, WEIGHTS) if (path / name).exists()]
        content = zipped({name: files.read_bytes(files.companion(path / name, name, name)) for name in present})
    else:
        content = files.read_bytes(path)
    if not content.startswith((HDF5_MARK, b"PK")):
        return _joined(_json(content, "the architecture"), files.read_bytes(weights or _weights_beside(path)))
    if weights is not None:
        raise ValueError("it is no architecture in JSON, so leave out weights=")
    return content


def _weights_beside(path: Path) -> Path:
    names = list(dict.fromkeys(name.format(path.stem) for name in _WEIGHTS_BESIDE))
    found = [name for name in names if (path.parent / name).exists()]
    if len(found) != 1:
        cause = f"both {found[0]!r} and {found[1]!r} lie beside it" if found else f"no {names[0]!r} lies beside it"
        raise ValueError(
            f"it is a Keras architecture without weights, and {cause}; "
            "name the file with unfreeze.keras.load(path, weights=...)"
        )
    return files.companion(path, found[0], "the weights")


def _joined(document: dict[str, Any], weights: bytes) -> bytes:
    if not weights.startswith(HDF5_MARK):
        raise ValueError("expected its weights in an HDF5 file, as model.save_weights('model.weights.h5') writes it")
    with hdf5.opened(weights) as file:
        items = hdf5.contents(file)
        group = items.get(LAYER_GROUPS, file)
        version = document.get("keras_version") or hdf5.text(group.attrs.get("keras_version", ""))
        if not hdf5.names(group, "layer_names"):
            metadata = {"keras_version": version or "3"}
            return zipped({METADATA: _encoded(metadata), CONFIG: _encoded(document), WEIGHTS: weights})
        with hdf5.opened(content := io.BytesIO(), "w") as whole:
            hdf5.copy_into(group, whole.create_group(LAYER_GROUPS))
            whole.attrs.update(model_config=json.dumps(document), keras_version=version or "1")
            if backend := group.attrs.get("backend", document.get("backend")):
                whole.attrs["backend"] = backend
    return content.getvalue()


def _encoded(document: Any) -> bytes:
    return json.dumps(document).encode()


def zipped(members: dict[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def unzipped(content: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: b"".join(files.unpacked(archive, name)) for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"expected a whole .keras archive, found a damaged one ({error})") from None


def parse(content: bytes, with_optimizer: bool = False) -> Source:
    return (_parse_h5 if content.startswith(HDF5_MARK) else _parse_archive)(content, with_optimizer)


def _json(text: Any, what: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, TypeError) as error:
        raise ValueError(f"expected {what} in JSON ({error})") from None
    if not isinstance(document, dict):
        raise ValueError(f"expected {what} as a JSON object, got {document!r:.40}")
    return document


def _version(text: Any) -> tuple[int, ...]:
    numbers = tuple(map(int, re.findall(r"\d{1,4}", hdf5.text(text))[:3]))
    if not numbers or numbers[0] not in (1, 2, 3):
        raise ValueError(f"expected a file of Keras 1, 2 or 3, got the version {text!r}")
    return numbers


def _parse_h5(content: bytes, with_optimizer: bool) -> Source:
    with hdf5.opened(content) as file:
        items, attributes = hdf5.contents(file), file.attrs
        if "model_config" not in attributes or LAYER_GROUPS not in items:
            raise ValueError(
                "it is an HDF5 file without a model's architecture, such as save_weights writes. Give both with "
                "unfreeze.keras.load('model.json', weights=path), where model.to_json() gave the first, "
                "or write the whole model with model.save(path)"
            )
        layers = items[LAYER_GROUPS]
        version = hdf5.text(attributes.get("keras_version", layers.attrs.get("keras_version", "1")))
        source = Source(
            "h5",
            _json(attributes["model_config"], "the architecture"),
            _version(version),
            hdf5.text(attributes.get("backend", layers.attrs.get("backend", ""))),
            _json(attributes.get("training_config", "{}"), "the training config"),
            _json(attributes.get(OUR_METADATA, "{}"), "the metadata"),
        )
        source.is_multi_backend = source.version < (2, 4) and "tf" not in version
        for name in hdf5.names(layers, "layer_names"):
            source.groups[name] = paths = _listed(items, f"{LAYER_GROUPS}/{name}")
            source.arrays |= {path: hdf5.array_of(items[path]) for path in paths}
        if with_optimizer and OPTIMIZER_GROUP in items:
            source.optimizer_state = [hdf5.array_of(items[path]) for path in _listed(items, OPTIMIZER_GROUP)]
    return source


def _listed(items: dict[str, Any], group: str) -> list[str]:
    if group not in items:
        raise ValueError(f"it lists the weights {group!r}, but does not hold them")
    paths = [f"{group}/{name}" for name in hdf5.names(items[group], "weight_names")]
    if missing := [path for path in paths if not hdf5.is_dataset(items.get(path))]:
        raise ValueError(f"it lists the weight {missing[0]!r}, but does not hold it")
    return paths


def _parse_archive(content: bytes, with_optimizer: bool) -> Source:
    members = unzipped(content)
    if WEIGHTS not in members or CONFIG not in members:
        raise ValueError(f"expected {CONFIG} and {WEIGHTS} in it, got {sorted(members)}; save it again from Keras")
    metadata, document = _json(members.get(METADATA, "{}"), METADATA), _json(members[CONFIG], CONFIG)
    source = Source("keras", document, _version(metadata.get("keras_version", "3")))
    source.compilation, source.metadata = document.get("compile_config") or {}, dict(metadata.get(OUR_METADATA, {}))
    with hdf5.opened(members[WEIGHTS]) as file:
        datasets = {path: item for path, item in hdf5.contents(file).items() if hdf5.is_dataset(item)}
        for path, item in datasets.items():
            if not path.startswith(OPTIMIZER_FOLDER):
                source.arrays[path] = hdf5.array_of(item)
        while with_optimizer and (path := f"{OPTIMIZER_FOLDER}/vars/{len(source.optimizer_state)}") in datasets:
            source.optimizer_state.append(hdf5.array_of(datasets[path]))
    return source

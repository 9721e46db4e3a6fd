"""What a Keras file declares."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path

from unfreeze.core.types import TensorType
from unfreeze.formats.format import Outline
from unfreeze.formats.keras import reader, rules
from unfreeze.formats.keras.model import MODEL
from unfreeze.formats.keras.source import parse, whole_model


def of_file(path: Path, weights: Path | None = None, backend: str | None = None) -> Outline:
    source = parse(whole_model(path, weights))
    model, wiring = reader.model_of(source)
    producer = "Keras " + ".".join(map(str, source.version)) + (f" on {source.backend}" if source.backend else "")
    outline = Outline(f"Keras .{source.packing}", {"producer": producer})
    for name, link in reader.named(wiring.inputs):
        outline.inputs[name] = None
        with suppress(ValueError, NotImplementedError):
            outline.inputs[name] = reader.declared_type(wiring.layers[link.layer])
    outline.outputs = {name: None for name, _ in reader.named(wiring.outputs)}
    outline.stored = {name: TensorType(array.dtype, array.shape) for name, array in source.arrays.items()}
    outline.ops = Counter(rules.key_of(item) for item in model.with_parts() if item.kind not in (MODEL, "InputLayer"))
    return outline

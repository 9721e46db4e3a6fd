"""Which other files an ONNX model needs."""

from pathlib import Path, PurePosixPath

from unfreeze.formats.onnx import parsing
from unfreeze.formats.onnx.storage import tensors_in


def locations(path: Path) -> list[str]:
    """Relative to the model's folder. Those that leave it are left out, and the reader refuses them."""
    model = parsing.structure(path)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    sparse = [part for tensor in model.graph.sparse_initializer for part in (tensor.values, tensor.indices)]
    found = {
        PurePosixPath(entry.value.replace("\\", "/"))
        for tensor in (*model.graph.initializer, *sparse, *tensors_in(nodes))
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location" and entry.value
    }
    return sorted(str(item) for item in found if not item.is_absolute() and ".." not in item.parts)

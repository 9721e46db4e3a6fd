"""How many channels a block has in a model that ONNX Runtime laid out for one processor. The file does not state it."""

from __future__ import annotations

import os
import platform
import warnings

import onnx

from unfreeze.formats.onnx import protos

DOMAIN = "com.microsoft.nchwc"
SETTING = "UNFREEZE_CHANNEL_BLOCK"
_NARROW, _WIDE = 8, 16


def block_of(graph: onnx.GraphProto) -> int:
    """0 if the model has no such ops."""
    nodes = list(protos.all_nodes(graph.node))
    blocked = [node for node in nodes if node.domain == DOMAIN]
    if not blocked:
        return 0
    if stated := os.environ.get(SETTING):
        if stated not in (str(_NARROW), str(_WIDE)):
            raise ValueError(f"expected {SETTING} to be {_NARROW} or {_WIDE}, got {stated!r}")
        return int(stated)
    graphs = [graph, *(inner for node in nodes for inner in protos.subgraphs(node))]
    if shown := _shown_block(blocked, {item.name: list(item.dims) for part in graphs for item in part.initializer}):
        return shown
    block = _block_of_this_processor()
    warnings.warn(
        f"the model was optimised for one kind of processor, and does not show which. Its channels were read in blocks "
        f"of {block}, as ONNX Runtime does on this one. If it was made on another, its results are wrong: set "
        f"{SETTING} to 8 (AVX2) or 16 (AVX-512 and Arm), or optimise the original with ORT_ENABLE_EXTENDED",
        stacklevel=2,
    )
    return block


def _shown_block(blocked: list[onnx.NodeProto], shapes: dict[str, list[int]]) -> int | None:
    """Counts of channels are padded to whole blocks, except that fewer inputs than a block stay as they are."""
    makers = {name: node for node in blocked for name in node.output}
    filters = {
        name: shape
        for name, node in makers.items()
        if node.op_type == "Conv" and node.input[1:] and len(shape := shapes.get(node.input[1], [])) == 4
    }
    for name, (outputs, inputs, _, _) in filters.items():
        if outputs % _WIDE or (inputs % _WIDE and inputs > _WIDE):
            return _NARROW
        if inputs == _NARROW and makers[name].input[0] in makers:
            return _NARROW
    if any(_NARROW < inputs < _WIDE for _, inputs, _, _ in filters.values()):
        return _WIDE
    for node in blocked:
        if node.op_type == "ReorderOutput" and node.input and node.input[0] in filters:
            padded = filters[node.input[0]][0]
            if any(item.name == "channels" and padded - item.i >= _NARROW for item in node.attribute):
                return _WIDE
    return None


def _block_of_this_processor() -> int:
    from llvmlite import binding

    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return _NARROW if is_x86 and not binding.get_host_cpu_features().get("avx512f") else _WIDE

"""Ops that are defined by other ops: a file's local functions, and the function bodies of ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.onnx import protos, tensors


def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(node: onnx.NodeProto, opset: int, inputs: Sequence[Variable | None]) -> onnx.FunctionProto:
    """The body that ONNX defines for this node, with the defaults of its attributes."""
    schema = schema_of(protos.domain_of(node), node.op_type, opset)
    if schema is None or not has_body(schema):
        raise NotImplementedError("this form of the op is not supported")

    def closest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [b"" if item is None else tensors.type_proto(type_of(item)).SerializeToString() for item in inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                closest(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
                node.SerializeToString(),
                types,
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(f"expected attributes and input types for which ONNX defines the op: {error}") from None
    else:
        content = schema.get_function_with_opset_version(closest(schema.function_opset_versions))  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise ValueError("expected attributes and input types for which ONNX defines the op")
    if unknown := {attribute.name for attribute in node.attribute} - schema.attributes.keys():
        raise NotImplementedError(f"the attributes {sorted(unknown)} are not supported")
    function.attribute_proto.extend(
        item.default_value for item in schema.attributes.values() if item.default_value.name
    )
    return function


def nodes_for_call(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for node in nodes:
        _resolve(node, given)
    return nodes


def _resolve(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for graph in protos.subgraphs(node):
        for inner in graph.node:
            _resolve(inner, given)
    for place, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[place]

"""ONNX files."""

from unfreeze.formats.format import Format, lazy

FORMAT = Format(
    name="onnx",
    title="an ONNX model",
    sniff=lambda path, head: True,
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:outline"),
    cuts=True,
    data_files=lazy(f"{__name__}.data_files:locations"),
    write=lazy(f"{__name__}.writer:write"),
    extensions=(".onnx",),
    write_options=("opset", "external_data"),
    origin=lazy(f"{__name__}.origin:OnnxOrigin.restored"),
    translate_deferred=lazy(f"{__name__}.reader:translate_deferred"),
)

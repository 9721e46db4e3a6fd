"""Builds small `.tflite` files. LiteRT has run those of `cases.py`, so it vouches for what this writes."""

import io
import zipfile
import zlib

import ml_dtypes
import numpy as np

from unfreeze.formats.tflite import flat, tensors
from unfreeze.formats.tflite.container import SCHEMA

new = SCHEMA.new
_METADATA = flat.Schema("""
    table Model name:string - - subgraphs:[Subgraph]
    table Subgraph - - inputs:[Tensor] outputs:[Tensor]
    table Tensor - - - - process_units:[Unit] - files:[File]
    table Unit options_type:uint8 options:Options
    choice Options NONE Normalization
    table Normalization mean:[float32] std:[float32]
    table File name:string - type:int8
""")


def type_number(dtype):
    return SCHEMA.choices["TensorType"].index(dtype.upper())


class Model:
    """Tensors and ops go into the latest subgraph. A tensor is its number."""

    def __init__(self, seed="model"):
        self.root = new("Model", version=3, operator_codes=[], subgraphs=[], buffers=[new("Buffer")], metadata=[])
        self.random = np.random.default_rng(zlib.crc32(seed.encode()))
        self.feeds, self.attachments = [], {}
        self.subgraph()

    def subgraph(self):
        self.current = new("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.root.subgraphs.append(self.current)
        return len(self.root.subgraphs) - 1

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, name=None, **fields):
        name = f"t{len(self.current.tensors)}" if name is None else name
        tensor = new("Tensor", name=name, shape=np.array(shape, np.int32), type=type_number(dtype), **fields)
        if scale is not None:
            scale = np.ravel(scale)
            zeros = np.full(scale.size, zero)
            tensor.quantization = new("QuantizationParameters", scale=scale, zero_point=zeros, quantized_dimension=axis)
        self.current.tensors.append(tensor)
        return len(self.current.tensors) - 1

    def noise(self, shape, dtype="float32", most=None):
        if "int" not in dtype:
            return self.random.normal(0, most or 1, shape).astype(dtype)
        high = most or np.iinfo(dtype).max
        return self.random.integers(0 if dtype[0] == "u" else -high, high + 1, shape).astype(dtype)

    def input(self, shape, dtype="float32", value=None, **fields):
        self.current.inputs.append(self.tensor(shape, dtype, **fields))
        if self.current is self.root.subgraphs[0]:
            self.feeds.append(self.noise(shape, dtype) if value is None else np.array(value, dtype).reshape(shape))
        return self.current.inputs[-1]

    def constant(self, value, dtype="int32", **fields):
        array = np.array(value, object if dtype == "string" else getattr(ml_dtypes, dtype, dtype))
        index = self.tensor(array.shape, dtype, buffer=len(self.root.buffers), **fields)
        self.root.buffers.append(new("Buffer", data=tensors.encode(self.current.tensors[index], array)))
        return index

    def weight(self, *shape, dtype="float32", most=None, **fields):
        return self.constant(self.noise(shape, dtype, most or (0.5 if "int" not in dtype else None)), dtype, **fields)

    def op(self, name, inputs, outputs=None, options=None, custom=None, intermediates=None, **fields):
        """`options` names the table of `fields`. Without `outputs`, it has one of float32."""
        outputs = self.tensor() if outputs is None else outputs
        number = SCHEMA.choices["BuiltinOperator"].index(name if custom is None else "CUSTOM")
        code = new("OperatorCode", builtin_code=number, deprecated_builtin_code=min(number, 127))
        code.version = 2 if name == "BROADCAST_TO" else 1
        operator = new("Operator", opcode_index=len(self.root.operator_codes), intermediates=intermediates)
        operator.inputs, operator.outputs = np.array(inputs, np.int32), np.array(outputs, np.int32).ravel()
        if custom is not None:
            code.custom_code, operator.custom_options = name, np.frombuffer(custom, np.uint8)
        for field, choice in (("builtin_options", "BuiltinOptions"), ("builtin_options2", "BuiltinOptions2")):
            if (table := f"{options}Options") in SCHEMA.choices[choice]:
                operator.present.update(
                    {f"{field}_type": SCHEMA.choices[choice].index(table), field: new(table, **fields)}
                )
        self.root.operator_codes.append(code)
        self.current.operators.append(operator)
        return outputs

    def give(self, outputs):
        self.current.outputs = np.ravel(outputs)
        return self

    def sign(self, key, inputs, outputs):
        inputs, outputs = (
            [new("TensorMap", name=name, tensor_index=index) for name, index in side.items()]
            for side in (inputs, outputs)
        )
        index = self.root.subgraphs.index(self.current)
        signature = new("SignatureDef", signature_key=key, inputs=inputs, outputs=outputs, subgraph_index=index)
        self.root.signature_defs = [*self.root.signature_defs, signature]

    def describe(self, labels, mean=127.5, std=127.5):
        """Adds the metadata of an image classifier."""
        part = _METADATA.new
        unit = part("Unit", options_type=1, options=part("Normalization", mean=[mean], std=[std]))
        output = part("Tensor", files=[part("File", name="labels.txt", type=2)])
        subgraph = part("Subgraph", inputs=[part("Tensor", process_units=[unit])], outputs=[output])
        content = flat.encode(part("Model", name="classifier", subgraphs=[subgraph]), b"M001")
        self.root.metadata.append(new("Metadata", name="TFLITE_METADATA", buffer=len(self.root.buffers)))
        self.root.buffers.append(new("Buffer", data=np.frombuffer(content, np.uint8)))
        self.attachments = {"labels.txt": "".join(f"{label}\r\n" for label in labels), "notes.txt": "kept"}

    def content(self):
        stream = io.BytesIO(flat.encode(self.root, b"TFL3"))
        if self.attachments:
            with zipfile.ZipFile(stream, "a") as archive:
                for name, text in self.attachments.items():
                    archive.writestr(zipfile.ZipInfo(name), text)
        return stream.getvalue()

    def save(self, path):
        path.write_bytes(self.content())
        return path


def sparse_rows(mask, block=1):
    """The sparsity of a matrix that stores the blocks of `block` columns where `mask` holds."""
    rows, columns = np.nonzero(mask)
    listed = new(
        "DimensionMetadata",
        format=1,
        array_segments_type=1,
        array_segments=new("Int32Vector", values=np.searchsorted(rows, np.arange(len(mask) + 1))),
        array_indices_type=3,
        array_indices=new("Uint8Vector", values=columns),
    )
    levels = [new("DimensionMetadata", dense_size=len(mask)), listed]
    levels += [new("DimensionMetadata", dense_size=block)] * (block > 1)
    blocked = np.array([1] * (block > 1), np.int32)
    return new("SparsityParameters", traversal_order=np.arange(len(levels)), block_map=blocked, dim_metadata=levels)


def layer(model, op, x, shape, form, x_scale=None, y_scale=None, y_shape=(), y_zero=0, **options):
    """A layer with weights in one of the forms in which files store them. `x_scale` makes it all integers."""
    axis = 3 if op == "DEPTHWISE_CONV_2D" else 0
    count, spread = shape[axis], (np.prod(shape) / shape[axis]) ** -0.5
    y = model.tensor(y_shape, form if form in ("uint8", "int16") else "int8", y_scale, y_zero) if x_scale else None
    if form == "float32":
        weight = model.weight(*shape, most=spread)
    elif form == "float16":
        weight = model.op("DEQUANTIZE", [model.weight(*shape, dtype=form, most=spread)], model.tensor(shape))
    elif form == "sparse":
        mask = model.random.random((shape[0], shape[1] // 4)) < 0.5
        stored = model.weight(*shape, most=spread, sparsity=sparse_rows(mask, 4))
        weight = model.op("DENSIFY", [stored], model.tensor(shape))
    else:
        most, dtype = (7, "int4") if form == "int4" else (127, "int8")
        scales = 2 * spread / most * (1 if form == "uint8" else model.random.uniform(0.5, 1.5, count))
        levels = model.noise(shape, "int8", most).astype(int) + 128 * (form == "uint8")
        weight = model.constant(
            levels, form if form == "uint8" else dtype, scale=scales, zero=128 * (form == "uint8"), axis=axis
        )
    if x_scale:
        bias = model.weight(count, dtype="int64" if form == "int16" else "int32", most=99, scale=x_scale * scales)
    else:
        bias = model.weight(count)
    table = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "FULLY_CONNECTED": "FullyConnected"}[op]
    return model.op(op, [x, weight, bias], model.tensor(y_shape) if y is None else y, table, **options)


def classifier(form, labels=("ant", "bee", "cow"), model=None):
    """For one 8 x 8 colour image. `form` is that of its weights; "hybrid" is int8 between floats."""
    model, count = model or Model(form), len(labels)
    dtype = {"int4": "int8"}.get(form, form) if "int" in form else "float32"
    zero, finer = 128 * (form == "uint8"), 256 if form == "int16" else 1
    first, second, third = (step / finer if "int" in form else None for step in (1 / 128, 1 / 32, 1 / 16))
    x = model.input((1, 8, 8, 3), dtype, scale=first, zero=zero, name="serving_default_image:0")
    sweep = {"stride_w": 2, "stride_h": 2, "fused_activation_function": 1}
    filters = "float32" if form == "sparse" else form
    y = layer(model, "CONV_2D", x, (4, 3, 3, 3), filters, first, second, (1, 4, 4, 4), zero, **sweep)
    y = model.op("RESHAPE", [y, model.constant([1, 64])], model.tensor((1, 64), dtype, second, zero))
    y = layer(model, "FULLY_CONNECTED", y, (count, 64), form, second, third, (1, count), zero)
    target = model.constant([1, count])
    y = model.op("RESHAPE", [y, target], model.tensor((1, count), dtype, third, zero), "Reshape", new_shape=[1, count])
    scale, zero = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)}.get(dtype, (None, 0))
    y = model.op("SOFTMAX", [y], model.tensor((1, count), dtype, scale, zero, name="Call:0"), "Softmax", beta=1.0)
    model.sign("serving_default", {"image": x}, {"scores": y})
    model.describe(labels)
    return model.give(y)


FORMS = ("float32", "float16", "sparse", "hybrid", "int8", "uint8", "int16", "int4")

"""SameDiff files built slot by slot from the description of the format, with none of the library's own code."""

import struct

import flatbuffers
import numpy as np

DTYPES = {"bool": 1, "float32": 5, "float64": 6, "int32": 9, "int64": 10}
VARIABLE, CONSTANT, ARRAY, PLACEHOLDER = range(4)


def _child(builder, value):
    if isinstance(value, dict):
        children = {slot: _child(builder, item) for slot, item in value.items() if not isinstance(item, np.generic)}
        builder.StartObject(max(value) + 1)
        for slot, item in value.items():
            if slot in children:
                builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
            else:
                getattr(builder, f"Prepend{item.dtype.name.title()}Slot")(slot, item.item(), 0)
        return builder.EndObject()
    if isinstance(value, list):
        items = [_child(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    create = {str: builder.CreateString, bytes: builder.CreateByteVector, np.ndarray: builder.CreateNumpyVector}
    return create[type(value)](value)


def flat_array(array, byte_order=">", order="C"):
    info = np.int64([array.ndim, *array.shape, *[1] * array.ndim, 0, 1, ord(order.lower())])
    content = array.astype(array.dtype.newbyteorder(byte_order)).tobytes(order)
    return {0: info, 1: content, 2: np.int8(DTYPES[array.dtype.name]), 3: np.int8(byte_order == ">")}


class File:
    def __init__(self):
        self.variables, self.nodes, self.ids, self.fields = [], [], {}, {}

    def variable(self, name, kind, dtype, slots=(), id=None):
        self.ids[name] = id or {0: np.int32(len(self.variables) + 1), 1: np.int32(0)}
        self.variables.append(
            {0: self.ids[name], 1: name, 2: np.int8(DTYPES.get(dtype, dtype)), 6: np.int8(kind), **dict(slots)}
        )

    def placeholder(self, name, dtype="float32", shape=None):
        self.variable(name, PLACEHOLDER, dtype, {} if shape is None else {3: np.int64(shape)})

    def stored(self, name, array, kind=CONSTANT, **layout):
        self.variable(name, kind, array.dtype.name, {4: flat_array(np.asarray(array), **layout)})

    def node(self, op, inputs, outputs, op_type=21, dtype="float32", slots=()):
        """Inputs and outputs are names, separated by spaces. An input may be made later."""
        id = np.int32(len(self.variables) + 1)
        for place, name in enumerate(outputs.split()):
            self.variable(name, ARRAY, dtype, id={0: id, 1: np.int32(place)})
        self.nodes.append(
            {0: id, 1: f"{outputs}_op", 2: np.int8(op_type), 6: inputs, 15: outputs.split(), 16: op, **dict(slots)}
        )

    def content(self):
        nodes = [node | {6: [self.ids[name] for name in node[6].split()]} for node in reversed(self.nodes)]
        builder = flatbuffers.Builder()
        builder.Finish(_child(builder, {1: self.variables, 2: nodes, **self.fields}))
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path


def java_text(text):
    return struct.pack(">H", len(text)) + text.encode()


def java_manifest(places):
    """A LinkedHashMap from names to pairs of longs. Classes that were described before are referred to by handle."""
    handles = []

    def once(key, describe):
        if key in handles:
            return b"\x71" + struct.pack(">I", 0x7E0000 + handles.index(key))
        handles.append(key)
        return describe()

    def described(name, flags, fields, parent=lambda: b"\x70"):
        def field(code, label):
            kind = "Ljava/lang/Object;"
            return (
                code.encode()
                + java_text(label)
                + (once(kind, lambda: b"\x74" + java_text(kind)) if code == "L" else b"")
            )

        head = b"\x72" + java_text(name) + struct.pack(">qBH", 1, flags, len(fields))
        return once(name, lambda: head + b"".join(field(*item) for item in fields) + b"\x78" + parent())

    def new(description):
        handles.append(None)
        return b"\x73" + description

    def long(value):
        number = described("java.lang.Long", 2, [("J", "value")], lambda: described("java.lang.Number", 2, []))
        return new(number) + struct.pack(">q", value)

    def hash_map():
        return described("java.util.HashMap", 3, [("F", "loadFactor"), ("I", "threshold")])

    content = b"\xac\xed\x00\x05" + new(described("java.util.LinkedHashMap", 2, [("Z", "accessOrder")], hash_map))
    content += struct.pack(">fiBBii", 0.75, 12, 0x77, 8, 16, len(places))
    for name, (offset, length) in places.items():
        content += once(name, lambda name=name: b"\x74" + java_text(name))
        content += new(described("org.nd4j.common.primitives.Pair", 2, [("L", "key"), ("L", "value")]))
        content += long(offset) + long(length)
    return content + b"\x78\x00"


def sdnb(file, appended=()):
    body, places = file.content(), {}
    for name, content in dict(appended).items():
        places[name] = 32 + len(body), len(content)
        body += content
    manifest = java_manifest(places)
    return b"SDNB" + struct.pack(">iqqq", 1, 32 + len(body), len(manifest), 32) + body + manifest

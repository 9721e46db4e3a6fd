"""Rewrites `formats/tflite/schema.txt`, the fields of a TensorFlow Lite file. It needs `ai-edge-litert`."""

import inspect
import re
from pathlib import Path

from ai_edge_litert import schema_py_generated as generated

TABLE = Path(__file__).resolve().parent.parent / "src" / "unfreeze" / "formats" / "tflite" / "schema.txt"
UNIONS = {
    "details": "QuantizationDetails",
    "array_segments": "SparseIndexVector",
    "array_indices": "SparseIndexVector",
    "builtin_options": "BuiltinOptions",
    "builtin_options2": "BuiltinOptions2",
}
SOURCE = inspect.getsource(generated)


def members(name):
    numbered = {number: key for key, number in vars(getattr(generated, name)).items() if key[0] != "_"}
    return " ".join(numbered[number] for number in range(len(numbered)))


def type_of(table, field, name):
    getter = inspect.getsource(getattr(getattr(generated, table), field))
    if name in UNIONS:
        return UNIONS[name]
    if inner := re.search(r"obj = (\w+)\(\)", getter):
        item = inner[1]
    elif "_tab.String(" in getter:
        item = "string"
    else:
        item = re.search(r"number_types\.(\w+)Flags, ", getter)[1].lower()
    return f"[{item}]" if "(self, j)" in getter else item


def rows():
    for name in ("BuiltinOperator", "TensorType", *dict.fromkeys(UNIONS.values())):
        yield f"choice {name} {members(name)}\n"
    for table, count in re.findall(r"^def (\w+)Start\(builder\):\n    builder.StartObject\((\d+)\)", SOURCE, re.M):
        fields = ["-"] * int(count)
        adders = rf"^def {table}Add(\w+)\(builder, \w+\):\n    builder.Prepend\w+Slot\((\d+), .*, (\S+)\)"
        for field, slot, default in re.findall(adders, SOURCE, re.M):
            name = re.sub("(?<=.)([A-Z])", r"_\1", field).lower()
            fields[int(slot)] = f"{name}:{type_of(table, field, name)}" + (f"={default}" if float(default) else "")
        yield " ".join(["table", table, *fields]) + "\n"


if __name__ == "__main__":
    TABLE.write_text("".join(rows()))

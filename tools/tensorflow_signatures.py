"""Rewrites the table of TensorFlow ops' outputs from TensorFlow's registry. It needs `tensorflow-cpu`."""

import re
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

TABLE = Path(__file__).parent.parent / "src/unfreeze/formats/tensorflow/signatures.tsv"
OUT_OF_SCOPE = re.compile(
    "Dataset|TPU|Xla|Boosted|Queue|Reader|Collective|Cudnn|Debug|Sdca|Barrier|Accumulator|Stage|Iterator|Apply"
    "|Nccl|Table|Candidate|Summary|SparseMatrix|Anonymous"
)


def type_of(op, argument):
    if argument.type_list_attr:
        return f"@{argument.type_list_attr}"
    if not argument.type_attr:
        return tf.as_dtype(argument.type).name
    (attribute,) = (item for item in op.attr if item.name == argument.type_attr)
    default = attribute.default_value.type
    return f"@{attribute.name}" + (f"={tf.as_dtype(default).name}" if default and attribute.name != "T" else "")


def row(op):
    outputs = [
        f"{item.name}:{type_of(op, item)}" + (f"*{item.number_attr}" if item.number_attr else "")
        for item in op.output_arg
    ]
    if len(outputs) == 1 and outputs[0].endswith(":@T"):
        return None
    return f"{op.name}\t{' '.join(outputs) or '-'}\n"


definitions = [op_def_registry.get(name) for name in sorted(dir(tf.raw_ops)) if not OUT_OF_SCOPE.search(name)]
TABLE.write_text("op\toutputs\n" + "".join(filter(None, (row(op) for op in definitions if op))))

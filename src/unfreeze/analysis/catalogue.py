"""Our ops, and the ops of ONNX, TensorFlow and ND4J that are read as them."""

from __future__ import annotations

import csv
import functools
import inspect
import re
from dataclasses import dataclass
from importlib import resources

from unfreeze import ops


@dataclass(frozen=True)
class OwnOp:
    name: str
    family: str
    signature: str
    doc: str


@dataclass(frozen=True)
class ForeignOp:
    framework: str
    name: str
    supported: bool
    aliases: tuple[str, ...] = ()

    @property
    def built_from(self) -> list[str]:
        """The ops of ours that it becomes. Which of them a node needs may depend on its attributes."""
        return _read_with().get((self.framework, self.name), [])

    def stands_for(self, own: str) -> bool:
        """Whether it is a form of our op, as opposed to only using it."""
        if not self.supported or re.search("_bp$|Grad|Backprop", self.name):
            return False
        ours, theirs = spelling(own), spelling(self.name)
        is_akin = len(ours) > 2 and len(theirs) > 2 and (ours in theirs or ours.startswith(theirs))
        return ours == theirs or self.built_from == [own] or (is_akin and own in self.built_from)


def spelling(name: str) -> str:
    """Without what frameworks differ in: domain, case, separators, version and number of axes."""
    return re.sub(r"[^a-z0-9]|(?<=[a-z_])v\d$|\dd$", "", name.rpartition(".")[2].lower())


@functools.cache
def _read_with() -> dict[tuple[str, str], list[str]]:
    """`tools/foreign_ops.py` makes the table from the import rules."""
    lines = resources.files(__package__).joinpath("foreign_ops.tsv").read_text().splitlines()
    return {(framework, name): own.split(",") for framework, name, own in csv.reader(lines[1:], delimiter="\t")}


def own_ops() -> list[OwnOp]:
    found = []
    for name in ops.__all__:
        function = getattr(ops, name)
        declared = inspect.signature(function)
        parameters = [item.replace(annotation=item.empty) for item in declared.parameters.values()]
        signature = declared.replace(parameters=parameters, return_annotation=declared.empty)
        family = function.__module__.rpartition(".")[2].replace("_", " ")
        found.append(OwnOp(name, family, f"{name}{signature}", inspect.getdoc(function) or ""))
    return found


def foreign_ops() -> list[ForeignOp]:
    """Those that are read, and those of the ONNX standard and of ND4J that are not."""
    import onnx

    from unfreeze.formats.onnx import functions, import_rules
    from unfreeze.formats.samediff import catalogue, table
    from unfreeze.formats.tensorflow import reader

    schemas = {f"{item.domain}.{item.name}".lstrip("."): item for item in onnx.defs.get_all_schemas()}
    in_onnx = {name: name == "Constant" or functions.has_body(schema) for name, schema in schemas.items()}
    in_onnx |= {f"{domain}.{name}".lstrip("."): True for domain, name in import_rules.RULES}
    in_nd4j = {entry.name: entry.aliases for entry in catalogue.entries()}
    with_kernels = {entry.name for entry in catalogue.entries() if table.lookup(entry)}
    return [
        *(ForeignOp("ONNX", name, supported) for name, supported in sorted(in_onnx.items())),
        *(ForeignOp("TensorFlow", name, True) for name in sorted(reader.supported_ops())),
        *(ForeignOp("ND4J", name, name in with_kernels, in_nd4j[name]) for name in sorted(in_nd4j)),
    ]

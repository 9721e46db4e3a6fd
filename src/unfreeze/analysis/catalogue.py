"""Our ops, and the ops of ONNX, TensorFlow and ND4J that are read as them. All of it follows from the import rules."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from unfreeze import ops

_PLUMBING = {"identity", "cast", "reshape", "expand_dims", "squeeze", "broadcast_to", "shape", "size", "check"}
_HELPER_DEPTH = 2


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

    @functools.cached_property
    def built_from(self) -> list[str]:
        """The ops of ours that it becomes. Which of them a node needs may depend on its attributes."""
        from unfreeze.nd4j.counterparts import ops_built_by

        found = ops_built_by(self.framework, self.name) if self.supported else None
        if not found:
            found = set(_mentioned(_rules()[self.framework].get(self.name), _HELPER_DEPTH))
            found = {name for name in found if _spelling(name) == _spelling(self.name)} or found - _PLUMBING or found
        return sorted(found)

    def stands_for(self, own: str) -> bool:
        """Whether it is a form of our op, as opposed to only using it."""
        if not self.supported or re.search("_bp$|Grad|Backprop", self.name):
            return False
        ours, theirs = _spelling(own), _spelling(self.name)
        is_akin = len(ours) > 2 and len(theirs) > 2 and (ours in theirs or ours.startswith(theirs))
        return ours == theirs or self.built_from == [own] or (is_akin and own in self.built_from)


def _spelling(name: str) -> str:
    return re.sub(r"[^a-z0-9]|(?<=[a-z_])v\d$|\dd$", "", name.rpartition(".")[2].lower())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _mentioned(rule: Any, depth: int) -> Iterator[str]:
    """The ops that a rule and its helpers name, for rules that take no stock inputs."""
    if isinstance(rule, functools.partial):
        for part in (rule.func, *rule.args):
            yield from _mentioned(part, depth)
    elif (name := getattr(rule, "__name__", "")) in ops.__all__ and getattr(ops, name) is rule:
        yield name
    elif inspect.isfunction(rule) and depth >= 0 and rule.__module__.startswith("unfreeze.formats"):
        names = set(_names_in(rule.__code__))
        yield from names.intersection(ops.__all__) - {"shape", "size"} if "ops" in names else ()
        helpers = [rule.__globals__.get(name) for name in names]
        for helper in (*helpers, *(cell.cell_contents for cell in rule.__closure__ or ())):
            yield from _mentioned(helper, depth - 1)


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


@functools.cache
def _rules() -> dict[str, dict[str, Callable[..., Any]]]:
    from unfreeze.formats.onnx import import_rules
    from unfreeze.formats.samediff import catalogue, table
    from unfreeze.formats.tensorflow import reader, source  # noqa: F401  # the first registers rules

    import_rules.lookup("", "Identity")  # which fills the table
    kernels = {entry.name: table.lookup(entry) for entry in catalogue.entries()}
    return {
        "ONNX": {f"{domain}.{name}".lstrip("."): rule for (domain, name), rule in import_rules.RULES.items()},
        "TensorFlow": dict(source.RULES),
        "ND4J": {name: kernel.function for name, kernel in kernels.items() if kernel is not None},
    }


def foreign_ops() -> list[ForeignOp]:
    """Those that are read, and those of the ONNX standard and of ND4J that are not."""
    import onnx

    from unfreeze.formats.onnx import functions
    from unfreeze.formats.samediff import catalogue
    from unfreeze.formats.tensorflow import reader

    schemas = {f"{item.domain}.{item.name}".lstrip("."): item for item in onnx.defs.get_all_schemas()}
    in_onnx = {name: name == "Constant" or functions.has_body(schema) for name, schema in schemas.items()}
    in_onnx |= dict.fromkeys(_rules()["ONNX"], True)
    in_nd4j = {entry.name: entry.aliases for entry in catalogue.entries()}
    return [
        *(ForeignOp("ONNX", name, supported) for name, supported in sorted(in_onnx.items())),
        *(ForeignOp("TensorFlow", name, True) for name in sorted(reader.supported_ops())),
        *(ForeignOp("ND4J", name, name in _rules()["ND4J"], in_nd4j[name]) for name in sorted(in_nd4j)),
    ]

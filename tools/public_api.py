"""Records the public interface in tests/data/public_api.txt, one fact to a line.

It records additions, and refuses to record a break. With --check it changes nothing, and fails on either.
With --print it writes the interface to stdout; `--check --record FILE` then compares another release with it.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import sys
import textwrap
import typing
from pathlib import Path

import unfreeze

RECORD = Path(__file__).resolve().parent.parent / "tests" / "data" / "public_api.txt"
HEADER = """\
# The public interface, which later releases must keep. tools/public_api.py adds to it.
# Lines that start with "op" are part of the .ufz format, so they cover private ops too.
"""
# What Python, dataclasses and pickle put in a class is not ours to promise.
MACHINERY = {
    *("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__str__", "__del__", "__replace__"),
    *(
        "__setattr__",
        "__delattr__",
        "__getstate__",
        "__setstate__",
        "__reduce__",
        "__getnewargs__",
        "__annotate_func__",
    ),
}


def literal(value):
    """Python text for a default, which is the same in every process."""
    if isinstance(value, type) or inspect.isfunction(value):
        return value.__name__
    return "..." if "<" in repr(value) and not isinstance(value, str) else repr(value)


class Text(str):
    __repr__ = str.__str__


def signature(function, operands=()):
    parameters = [
        parameter.replace(
            annotation=Text("operand") if parameter.name in operands else parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else Text(literal(parameter.default)),
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_ours(item):
    return getattr(item, "__module__", "").partition(".")[0] == "unfreeze"


def assigned_attributes(kind):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stores = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if ast.unparse(node.value) == "self"}


def member(kind, name):
    item = inspect.getattr_static(kind, name, None)
    if isinstance(item, property):
        return "attribute" if item.fset else "read-only attribute"
    if isinstance(item, classmethod | staticmethod):
        return f"class method {signature(getattr(kind, name))}"
    if inspect.isfunction(item):
        return f"method {signature(item)}"
    frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen
    return "read-only attribute" if frozen or issubclass(kind, tuple) else "attribute"


def class_facts(path, kind, public):
    built = inspect.isfunction(kind.__init__) or hasattr(kind, "_fields")
    yield path, f"class {signature(kind)}" if built else "class"
    for base in kind.__mro__[1:-1]:
        if base in public or base.__module__ == "builtins":
            yield f"{path} is a {base.__name__}", "base"
    names = set()
    for owner in filter(is_ours, kind.__mro__):
        found = {*vars(owner), *inspect.get_annotations(owner), *assigned_attributes(owner)}
        names |= {name for name in found if not name.startswith("_")}
        methods = {name for name, item in vars(owner).items() if inspect.isfunction(item)}
        names |= {name for name in methods - MACHINERY if name.startswith("__") and name.endswith("__")}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    for name in sorted(names):
        yield f"{path}.{name}", "field" if name in fields else member(kind, name)


def exported(module):
    # `onnx` is kept out of __all__, where a star import would let it shadow the package of that name.
    for name in sorted({*module.__all__, *(["onnx"] if module is unfreeze else [])}):
        yield f"{module.__name__}.{name}", (item := getattr(module, name))
        if inspect.ismodule(item):
            yield from exported(item)


def library_facts():
    from unfreeze.callbacks import Run

    items = dict(exported(unfreeze))
    classes = {item for item in items.values() if isinstance(item, type)}
    for path, item in items.items():
        if isinstance(item, type):
            yield from class_facts(path, item, classes)
        elif callable(item):
            yield path, f"function {signature(item)}"
        else:
            yield path, "module" if inspect.ismodule(item) else "value"
    yield from itertools.islice(class_facts("a callback's run", Run, classes), 1, None)  # only `fit` makes one


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def op_facts():
    from unfreeze.core.registry import OPS, built_in

    built_in("deferred")  # loads every module that defines ops
    for name, op in sorted(OPS.items()):
        yield f"op {name}", signature(op.function, [role.name for role in op.schema.roles])
        for attribute, annotation in typing.get_type_hints(op.function).items():
            yield from ((f"op {name} {attribute}={choice!r}", "choice") for choice in choices(annotation))


def command_facts(path, command):
    import click

    yield path, "command"
    context = click.Context(command)
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        info = parameter.to_info_dict()
        traits = ["flag" if info.get("is_flag") else parameter.type.name.removesuffix(" range")]
        traits += ["repeats"] * (parameter.multiple or parameter.nargs != 1) + ["required"] * parameter.required
        if not info.get("is_flag") and isinstance(parameter.default, str | int | float):
            traits.append(f"default {parameter.default!r}")
        spellings = [f"argument {arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        for spelling in [*spellings, *parameter.secondary_opts]:
            yield f"{path} {spelling}", ", ".join(traits)
            yield from ((f"{path} {spelling}={choice}", "choice") for choice in getattr(parameter.type, "choices", ()))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from command_facts(f"{path} {name}", command.get_command(context, name))


def facts():
    found = dict([*library_facts(), *op_facts()])
    if (Path(unfreeze.__file__).parent / "cli").is_dir():  # the first releases had none
        found |= command_facts("$ unfreeze", importlib.import_module("unfreeze.cli.main").main)
    return found


def parameters(text):
    """Those that can be given by position, in order, and the rest; each as its kind, its text and its default."""
    parsed = ast.parse(f"def function{text}: pass").body[0].args
    ordered = [("only", item) for item in parsed.posonlyargs] + [("either", item) for item in parsed.args]
    defaults = [None] * (len(ordered) - len(parsed.defaults)) + parsed.defaults
    positional = [
        (kind, ast.unparse(item), default and ast.unparse(default))
        for (kind, item), default in zip(ordered, defaults, strict=True)
    ]
    others = {
        ("keyword", ast.unparse(item), default and ast.unparse(default))
        for item, default in zip(parsed.kwonlyargs, parsed.kw_defaults, strict=True)
    }
    return positional, others | {
        (star, "", "()") for star, item in [("*", parsed.vararg), ("**", parsed.kwarg)] if item
    }


def extends(old, new):
    """Whether every use of `old` means the same with `new`."""
    if (old, new) == ("read-only attribute", "attribute"):
        return True
    if new.replace(", repeats", "") == old:  # an option that may now be given several times
        return True
    (old_kind, bracket, old_rest), (new_kind, _, new_rest) = old.partition("("), new.partition("(")
    if old_kind != new_kind or not (old_rest and new_rest):
        return False
    (old_ordered, old_others), (ordered, others) = parameters(bracket + old_rest), parameters(bracket + new_rest)
    appended = ordered[len(old_ordered) :]
    if ordered[: len(old_ordered)] != old_ordered or not old_others <= others:
        return False
    if appended and ("*", "", "()") in old_others:
        return False
    return all(default is not None for *_, default in [*appended, *(others - old_others)])


def differences(recorded, current):
    """The breaks and the additions, as lines to print."""
    breaks = [f"removed: {key}: {text}" for key, text in recorded.items() if key not in current]
    additions = []
    for key, text in current.items():
        if key not in recorded:
            command = re.split(" -| argument", key)[0]
            demanded = "required" in text.split(", ") and command in recorded
            (breaks if demanded else additions).append(f"new: {key}: {text}")
        elif text != recorded[key]:
            change = f"changed: {key}\n    was {recorded[key]}\n    now {text}"
            (additions if extends(recorded[key], text) else breaks).append(change)
    return breaks, additions


def read(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return dict(line.split(": ", 1) for line in lines if not line.startswith("#"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--print", action="store_true")
    parser.add_argument("--record", type=Path, default=RECORD)
    options = parser.parse_args()
    current = facts()
    text = HEADER + "".join(f"{key}: {fact}\n" for key, fact in current.items())
    if options.print:
        sys.stdout.write(text)
        return
    breaks, additions = differences(read(options.record), current)
    if breaks:
        advice = f"Put them back. Only if one was never released, delete its line from {options.record.name}."
        raise SystemExit("\n".join(["These changes break programs or files that work today:", *breaks, advice]))
    if not options.check:
        options.record.write_text(text, encoding="utf-8")
    elif additions:
        advice = "If they are meant to stay for good, run `python tools/public_api.py`. Otherwise make them private."
        raise SystemExit("\n".join(["Nothing is broken, but these are newly public:", *additions, advice]))


if __name__ == "__main__":
    main()

"""How an importer's errors come to name the node and the file.

A rule raises ValueError for a wrong node, and NotImplementedError for a valid one that is not supported.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from google.protobuf.message import DecodeError

from unfreeze._util.errors import ModelFileError, OpError, UnsupportedOpError
from unfreeze.core.assumptions import UndecidedError
from unfreeze.formats.files import MISFITS


class NodeError(Exception):
    """An error that already names its node."""

    op_type = ""


# Each stays of its kind, as `effects.branch` tells by an OpError that a branch can never be taken.
_NODE_ERRORS = {kind: type(kind.__name__, (NodeError, kind), {}) for kind in (NotImplementedError, OpError, ValueError)}


def cause_of(error: Exception) -> str:
    """For an error in the translation of one node. Those that our checks raise explain themselves."""
    if isinstance(error, UndecidedError):
        return str(error) or "expected an input whose rank the file declares"
    if isinstance(error, ValueError | NotImplementedError | OSError):
        return str(error)
    return f"expected inputs and attributes that the op takes ({type(error).__name__}: {error})"


@contextmanager
def blaming(label: str, op_type: str = "") -> Iterator[None]:
    """Puts `label`, such as "Conv node 'first'", in front of an error that names no node yet."""
    try:
        yield
    except NodeError:
        raise
    except (UndecidedError, NotImplementedError, OSError, *MISFITS) as error:
        is_limit = isinstance(error, UndecidedError | NotImplementedError)
        kind = NotImplementedError if is_limit else OpError if isinstance(error, OpError) else ValueError
        blamed = _NODE_ERRORS[kind](f"{label}: {cause_of(error)}")
        blamed.op_type = op_type
        raise blamed from error


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turns what a reader raises on purpose into the errors that users catch, with the file's `name` in front."""
    refusal = f"cannot read {name}"
    try:
        yield
    except UnsupportedOpError as error:
        raise UnsupportedOpError(f"{refusal}: {error}", error.ops) from None
    except NotImplementedError as error:
        op_type = getattr(error, "op_type", "")
        raise UnsupportedOpError(f"{refusal}: {error}", (op_type,) if op_type else ()) from None
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{refusal}: it is damaged, as the text {error.object[:60]!r} is not UTF-8") from None
    except (ValueError, TypeError, DecodeError) as error:
        raise ModelFileError(f"{refusal}: {error}") from error


def require_support(missing: Sequence[tuple[str, str]]) -> None:
    """Raises one error for all of a file's nodes that have no rule, each given as its op and its name."""
    if not missing:
        return
    counts, first = Counter(op for op, _ in missing), dict(reversed(missing))
    lines = "".join(
        f"\n  {op} node {first[op]!r}" + (f" and {count - 1} more" if count > 1 else "")
        for op, count in sorted(counts.items())
    )
    advice = (
        "If you need only a part without them, cut it out with load(path, inputs=, outputs=) or `unfreeze convert`."
    )
    raise UnsupportedOpError(f"expected supported ops only, but these are not:{lines}\n{advice}", tuple(sorted(counts)))

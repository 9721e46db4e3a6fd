"""What a format remembers about the file that a graph came from."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, TypeAlias

from unfreeze.core.variable import Variable

Standing: TypeAlias = Literal["trained", "frozen", "biased", "unbiased", "fixed"]
"""A weight is "trained", or "frozen" until it is asked for. A batch norm's statistic follows the "biased" or "unbiased"
moments of the batches. What is "fixed" never changes."""


@dataclass(frozen=True, eq=False)
class Origin:
    """Only its own format knows what it holds. Every other layer keeps to these methods.

    A `.ufz` file stores the fields of a subclass, so each needs a default. They may hold plain values, arrays,
    variables and nodes, and lists, tuples and dicts of those. A whole file is best held as an array of bytes.
    """

    format: ClassVar[str] = ""
    """The name of the `Format`. It is empty for a graph that came from no file."""
    is_export: ClassVar[bool] = False
    """Whether files of this format come from exporters that merge and copy weights."""
    keeps_quantized: ClassVar[bool] = False
    """Whether a quantised layer can be written back only as one, so that its new head should be quantised too."""

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """From the fields in a `.ufz` file, of which a newer release may have written more."""
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def for_copy(self) -> Self:
        """What still holds for a graph whose nodes were built anew."""
        return self

    def within(self, kept: Container[Variable]) -> Self:
        """As if the file had never had the nodes whose results are all gone."""
        return self

    def meant_by(self, name: str) -> str:
        """For a name that no variable has: the variable's name, if the file knows it by both."""
        return name

    def standing(self, name: str) -> Standing | None:
        """What the file says of a stored tensor. Most formats say nothing, and then its readers tell."""
        return None

    def constrained(self, name: str, value: Variable) -> Variable:
        """A weight's value after an update, within the bounds that the file sets it."""
        return value

    def inner_steps(self) -> set[Variable] | None:
        """The results that the importer added inside one node of the file. None if it kept no record."""
        return None

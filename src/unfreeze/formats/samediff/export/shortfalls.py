"""What we write but SameDiff 1.0.0-M2.1 cannot run or train, as tests/with_nd4j observed it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from unfreeze.core import dtypes
from unfreeze.formats.samediff.export.target import Step, Wire

_CONTROL = {"switch", "merge", "enter", "exit", "next_iteration"}
_NO_GRADIENT = {
    *("solve", "triangular_solve", "matrix_determinant", "cholesky", "qr", "svd", "bitcast", "select"),
    *("lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "betainc"),
}
_WRONG_GRADIENT = {"gather", "floormod", "matrix_inverse", "cumprod", "scatter_mul", "scatter_max", "scatter_min"}


def _run_obstacle(step: Step) -> str | None:
    name = step.node.op_name
    if name not in ("identity", *_CONTROL) and any(wire.dtype == dtypes.STRING for wire in step.inputs):
        return f"{name} on strings"
    return name if name == "sqrtm" else None


def _training_obstacle(step: Step) -> str | None:
    name = step.node.op_name
    if name in _CONTROL:
        return "branches and loops"
    if name == "pad" and step.inputs[2].trains:
        return "the value that pad adds"
    return name if name in _NO_GRADIENT or name in _WRONG_GRADIENT else None


def _behind_parameters(results: Sequence[Wire]) -> set[Step]:
    """The steps that a gradient passes on its way from these results."""
    steps, pending = set[Step](), list(results)
    while pending:
        wire = pending.pop()
        if wire.trains and wire.step is not None and wire.step not in steps:
            steps.add(wire.step)
            pending += wire.step.inputs
    return steps


def warning(path: Path, steps: Sequence[Step], trained: Sequence[Wire]) -> str | None:
    """`trained` are the losses, or else the outputs."""
    if names := sorted(set(filter(None, map(_run_obstacle, steps)))):
        return (
            f"unfreeze can open {str(path)!r}, but SameDiff cannot run {', '.join(names)}. "
            "To run it there, save outputs that do not need those ops."
        )
    if names := sorted(set(filter(None, map(_training_obstacle, _behind_parameters(trained))))):
        return (
            f"SameDiff can run {str(path)!r} but not train it, as its gradient is missing or wrong for: "
            f"{', '.join(names)}. To train it there, freeze the parameters that lead to those ops."
        )
    return None

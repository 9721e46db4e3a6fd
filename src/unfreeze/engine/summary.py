"""What users can learn about a plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanSummary:
    """How the compiled engine runs something, for the shapes of some feeds."""

    kernels: int
    """How many generated kernels one call launches."""
    fallbacks: tuple[str, ...]
    """The nodes that run by their NumPy kernels instead."""
    arena_bytes: int
    """The temporary memory of one call."""

"""A stage of the compiled engine, and the plans that it has for the sizes that it has met."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from unfreeze._util.building import building
from unfreeze._util.errors import CompilerFaultError, UnfreezeError
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.residency import Lent
from unfreeze.core.variable import (
    Node,
)
from unfreeze.engine import progress
from unfreeze.engine.compiler.ir.plans import PrepareCall, StageBreakError
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.cpu.runtime.pool import shared_pool

_KEPT_PLANS = 32
"""For each stage. A graph that needs a size as a number gets a plan for each value, and each plan has an arena."""


class AnyPlan(Protocol):
    """What a back end makes of a stage. Each method gives None for shapes that fail its guards."""

    fallbacks: list[Node]
    kernel_count: int

    def arena_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int | None: ...

    def __call__(self, inputs: Sequence[Array]) -> list[Array] | None: ...


Planner: TypeAlias = Callable[[Program, Sequence[tuple[int, ...]], PrepareCall], AnyPlan]


def dense(array: Array) -> Array:
    if isinstance(array, Lent):
        return array
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


class Stage:
    """A run of nodes whose sizes all follow from the shapes of its inputs."""

    def __init__(self, program: Program, planner: Planner, prepare_call: PrepareCall) -> None:
        self.program, self._planner, self._prepare_call = program, planner, prepare_call
        self._plans: list[tuple[list[int], AnyPlan]] = []
        """With the ranks of their inputs, oldest first. Replaced and never changed, as other threads read it."""

    def existing_plan(self, inputs: Sequence[Array]) -> AnyPlan | None:
        shapes, ranks = [array.shape for array in inputs], [array.ndim for array in inputs]
        fitting = (plan for made, plan in self._plans if made == ranks and plan.arena_bytes(shapes) is not None)
        return next(fitting, None)

    def plan_for(self, inputs: Sequence[Array]) -> AnyPlan:
        shapes, ranks = [array.shape for array in inputs], [array.ndim for array in inputs]
        shared_pool()  # made now, as its code has to outlive the plan
        while True:
            seen = self._plans
            if (plan := self.existing_plan(inputs)) is not None:
                return plan
            with building:
                if self._plans is seen:  # or else another thread may have made just this one
                    plan = self._new_plan(shapes)
                    self._plans = [*seen[1 - _KEPT_PLANS :], (ranks, plan)]
                    return plan

    def _new_plan(self, shapes: Sequence[tuple[int, ...]]) -> AnyPlan:
        try:
            with progress.shown():
                return jit.with_own_code(lambda: self._planner(self.program, shapes, self._prepare_call))
        except (UnfreezeError, StageBreakError, UndecidedError, MemoryError, Warning):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
            raise CompilerFaultError(
                f"compiling failed with {cause}. Please report this; until it is fixed, use engine='reference'"
            ) from error

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        inputs = list(map(dense, inputs))
        ranks = [array.ndim for array in inputs]
        for made, plan in self._plans:
            if made == ranks and (outputs := plan(inputs)) is not None:
                return outputs
        outputs = self.plan_for(inputs)(inputs)
        assert outputs is not None, "a plan must fit the shapes that it was built for"
        return outputs

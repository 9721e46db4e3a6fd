"""Chains the kernels from one product of batches to the next by blocks of rows, where a whole matrix is too large.

A task then takes a few dozen queries through the scores, the softmax and the values. Their scores never leave that
core's cache, and there are tasks for any number of threads, however few the heads.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from unfreeze.core import sizes
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, counters_over
from unfreeze.engine.compiler.ir.loops import Buffer, Counter, Kernel, Load, Loop, Statement, flat_offset
from unfreeze.engine.compiler.ir.plans import Product
from unfreeze.engine.compiler.ir.values import Read
from unfreeze.engine.compiler.passes.chains import Chain, keeps_to_its_slab, leading

_FEWEST_ROWS = 48


@dataclass
class RowChain:
    """Row `i` of each link depends on no other row of an earlier link."""

    rows: Size
    """Of one matrix."""
    by_row: Chain
    """Its slabs are the rows of all the matrices."""

    @property
    def links(self) -> dict[Group, Kernel]:
        return self.by_row.links

    def kernel(self, readers: Mapping[Buffer, int], product_kernel: Callable[[Group, int], Kernel]) -> Kernel:
        """`product_kernel` gives each task of a product so many rows, and counts those blocks in its `outer`."""
        heights = math.lcm(*(link.plan.height for link in self.links if isinstance(link.plan, Product)))
        block, all_rows = -(-_FEWEST_ROWS // heights) * heights, self.by_row.slabs
        blocks = sizes.ceildiv(self.rows, block)
        task = Counter("block", all_rows // self.rows * blocks)
        matrix, number = loops.unflatten(task.size(), (all_rows // self.rows, blocks))
        first = matrix * self.rows + number * block
        stop = matrix * self.rows + sizes.minimum((number + 1) * block, self.rows)

        body: list[Statement] = []
        work: Size = 0
        for group, link in self.links.items():
            if isinstance(group.plan, Product):
                link = product_kernel(group, block)
                share = link.task.extent // sizes.product(link.outer)
                body.append(Loop(link.task, link.body, task.size() * share, (task.size() + 1) * share))
                work += link.work * share
            else:
                share = link.task.extent // all_rows
                body.append(Loop(link.task, link.body, first * share, stop * share))
                work += link.work * share * block
        local = {}
        for buffer in self.by_row.passing(readers):
            length = sizes.product(buffer.shape) // all_rows
            home, start = loops.scratch(buffer.dtype, length * block)
            local[buffer] = home, start - first * length
        return Kernel(task, body, work, local=local)


@dataclass
class RowChainer:
    kernels: Mapping[Group, Kernel]
    read: Read
    readers: Mapping[Buffer, int]
    """How many need each buffer, in the whole program."""
    example: Callable[[Size], int]
    cache_bytes: int

    def chains(self, groups: Sequence[Group]) -> Iterator[Group | RowChain]:
        """`groups` in a running order. Those between the links of a chain move in front of it."""
        pending = collections.deque(groups)
        while pending:
            group = pending.popleft()
            if chain := self._starting_with(group, pending):
                last = next(reversed(chain.links))
                while (passed := pending.popleft()) is not last:
                    if passed not in chain.links:
                        yield passed
            yield chain or group

    def _starting_with(self, first: Group, later: Sequence[Group]) -> RowChain | None:
        if not (isinstance(plan := first.plan, Product) and plan.batch and first.anchor is not None):
            return None
        if self.example(plan.rows * plan.columns) * first.anchor.dtype.itemsize <= self.cache_bytes:
            return None
        chain = RowChain(plan.rows, Chain(sizes.product((*plan.batch, plan.rows))))
        for group in (first, *later):
            if group is not first and chain.by_row.writes.isdisjoint(group.reads | group.writes):
                continue
            if not self._fits(chain, group):
                return None
            chain.by_row.add(group, self.kernels[group])
            if group is not first and isinstance(group.plan, Product):
                # A training step reads the scores again and across, which a chain of whole matrices serves better.
                on_the_way = chain.by_row.writes - group.writes
                return chain if all(chain.by_row.is_private(buffer, self.readers) for buffer in on_the_way) else None
        return None

    def _fits(self, chain: RowChain, group: Group) -> bool:
        kernel, by_row = self.kernels.get(group), chain.by_row
        if kernel is None:
            return False
        totals = [sizes.product(buffer.shape) for buffer in group.writes]
        if isinstance(plan := group.plan, Product):
            is_alike = plan.rows == chain.rows and sizes.product((*plan.batch, plan.rows)) == by_row.slabs
            if not (is_alike and plan.right_is_packed and self._multiplies_own_rows(plan, by_row)):
                return False
        elif plan is None and leading(kernel.outer, by_row.slabs) is not None:
            totals.append(kernel.task.extent)
        else:
            return False
        return all(total // by_row.slabs * by_row.slabs == total for total in totals) and all(
            keeps_to_its_slab(by_row, stage.shape, stage.expr) for stage in group.stages
        )

    def _multiplies_own_rows(self, plan: Product, chain: Chain) -> bool:
        """Whether all that it takes from `chain` is its left operand, as that lies in memory."""
        at, inner = counters_over(plan.batch)[1], plan.taps * plan.depth
        k, tile = Counter("k", inner).size(), Counter("tile", sizes.ceildiv(plan.rows, plan.height)).size()
        widened = [] if plan.widen is None else [plan.widen(self.read, at, k, tile)]
        if not chain.writes.isdisjoint(loops.buffers_read(plan.right(self.read, at, k, tile), *widened)):
            return False
        element = plan.left(self.read, at, tile, k)[0]
        if chain.writes.isdisjoint(loops.buffers_read(element)):
            return True
        row = tile * plan.height if plan.rows % plan.height == 0 else sizes.minimum(tile * plan.height, plan.rows - 1)
        return (
            isinstance(element, Load)
            and element.offset == flat_offset((*at, row, k), (*plan.batch, plan.rows, inner))
            and sizes.product(element.buffer.shape) == chain.slabs * inner
        )

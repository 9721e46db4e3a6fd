"""Chains kernels that work on the same batch of matrices, so that one task takes one matrix through them all.

What passes between the links stays in that core's cache, and needs memory for one matrix a thread. That tiles attention
and its gradient by head, however they were spelled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from unfreeze.core import sizes
from unfreeze.core.sizes import Size, Symbol
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, counters_over
from unfreeze.engine.compiler.ir.loops import Buffer, Counter, Expr, Guard, Kernel, Load, Loop, flat_offset
from unfreeze.engine.compiler.ir.plans import Panels, Product
from unfreeze.engine.compiler.ir.values import Read, Shape

_SLABS_PER_THREAD = 3


@dataclass
class Chain:
    """Each result of its links falls into `slabs` equal runs, and run `i` depends on no other run."""

    slabs: Size
    links: dict[Group, Kernel] = field(default_factory=dict)
    writes: set[Buffer] = field(default_factory=set)

    def add(self, group: Group, kernel: Kernel) -> None:
        self.links[group] = kernel
        self.writes |= group.writes

    def is_private(self, buffer: Buffer, readers: Mapping[Buffer, int]) -> bool:
        """`readers` counts who needs each buffer, in the whole program."""
        return sum(buffer in link.reads for link in self.links) == readers[buffer]

    def passing(self, readers: Mapping[Buffer, int]) -> list[Buffer]:
        """The buffers that only go from link to link."""
        passed = self.writes & {buffer for link in self.links for buffer in link.reads - link.writes}
        return sorted((b for b in passed if self.is_private(b, readers)), key=lambda buffer: buffer.number)

    def kernel(self, readers: Mapping[Buffer, int]) -> Kernel:
        slab, local = Counter("slab", self.slabs), {}
        for buffer in self.passing(readers):
            length = sizes.product(buffer.shape) // self.slabs
            home, start = loops.scratch(buffer.dtype, length)
            local[buffer] = home, start - slab.size() * length
        shares = [(link, link.task.extent // self.slabs) for link in self.links.values()]
        body = [Loop(link.task, link.body, slab.size() * share, (slab.size() + 1) * share) for link, share in shares]
        return Kernel(slab, list(body), sum(link.work * share for link, share in shares), local=local)


def leading(extents: Shape, slabs: Size) -> int | None:
    """How many of `extents` multiply to `slabs`."""
    return next((count for count in range(len(extents) + 1) if sizes.product(extents[:count]) == slabs), None)


class Chainer:
    def __init__(
        self, kernels: Mapping[Group, Kernel], read: Read, example: Callable[[Size], int], threads: int
    ) -> None:
        self._kernels, self._read, self._example, self._threads = kernels, read, example, threads

    def chains(self, groups: Sequence[Group]) -> Iterator[Group | Chain]:
        """`groups` in a running order. One that has nothing to do with the open chain moves in front of it."""
        chain: Chain | None = None
        for group in groups:
            if chain and self._fits(chain, group):
                chain.add(group, self._kernels[group])
                continue
            slabs = self._slabs_of(group)
            if chain and (slabs is not None or not chain.writes.isdisjoint(group.reads)):
                yield chain if len(chain.links) > 1 else next(iter(chain.links))
                chain = None
            if slabs is None:
                yield group
            else:
                chain = Chain(slabs)
                chain.add(group, self._kernels[group])
        if chain:
            yield chain if len(chain.links) > 1 else next(iter(chain.links))

    def _slabs_of(self, group: Group) -> Size | None:
        """The matrices of a group that may start a chain, if they keep the threads busy at the smallest sizes too."""
        if not isinstance(group.plan, Product | Panels):
            return None
        slabs = sizes.product(self._kernels[group].outer)
        fewest = loops.smallest(slabs)
        enough = self._example(slabs) >= _SLABS_PER_THREAD * self._threads and 2 * self._example(fewest) > self._threads
        return slabs if enough else None

    def _fits(self, chain: Chain, group: Group) -> bool:
        kernel = self._kernels.get(group)
        if kernel is None or leading(kernel.outer, chain.slabs) is None:
            return False
        # Loops join only for the sake of their input. A packing or a product is there for a later link.
        if group.anchor is None and chain.writes.isdisjoint(group.reads):
            return False
        totals = [kernel.task.extent, *(sizes.product(buffer.shape) for buffer in chain.writes | group.writes)]
        totals += [link.task.extent for link in chain.links.values()]
        return all(total // chain.slabs * chain.slabs == total for total in totals) and all(
            keeps_to_its_slab(chain, shape, expr) for shape, expr in self._elements(group)
        )

    def _elements(self, group: Group) -> Iterator[tuple[Shape, Expr]]:
        """All that `group` computes, each over the counters of a shape."""
        yield from ((stage.shape, stage.expr) for stage in group.stages)
        if (anchor := group.anchor) is None:
            return
        if isinstance(plan := anchor.plan, Panels):
            (source,) = anchor.inputs
            yield source.shape, self._read(source, counters_over(source.shape)[1])
            return
        assert isinstance(plan, Product), "no other kernel has leading axes to chain by"
        at, k = counters_over(plan.batch)[1], Counter("k", plan.taps * plan.depth).size()
        place = Symbol("place").size()
        for expr in (*plan.left(self._read, at, place, k), plan.right(self._read, at, k, place)):
            yield plan.batch, expr


def keeps_to_its_slab(chain: Chain, shape: Shape, element: Expr) -> bool:
    """If an offset moves by one slab with each slab, and is in bounds in the first and the last, it is in its own."""
    if chain.writes.isdisjoint(loops.buffers_read(element)):
        return True
    if not chain.writes.isdisjoint(loops.indices_read(element)):
        return False
    counters = counters_over(shape)[0]
    extents = tuple(counter.extent for counter in counters)
    if (count := leading(extents, chain.slabs)) is None:
        return False
    slab = flat_offset([counter.size() for counter in counters[:count]], extents[:count])
    for expr in loops.walk(element):
        if isinstance(expr, Load) and expr.buffer in chain.writes:
            others = [expr.offset - slab * (sizes.product(expr.buffer.shape) // chain.slabs)]
        elif isinstance(expr, Guard) and not chain.writes.isdisjoint(loops.buffers_read(expr)):
            others = list(loops.indices(expr))
        else:
            continue
        if not all(sizes.atoms(size).isdisjoint(counters[:count]) for size in others):
            return False
    return True

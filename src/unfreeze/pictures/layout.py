"""Places the boxes of an acyclic graph in rows, from top to bottom, after Sugiyama's method.

Boxes are numbered so that every link goes from a lower number to a higher one.
"""

from __future__ import annotations

import bisect
import graphlib
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_BETWEEN_BOXES, _BETWEEN_LINES, _BETWEEN_ROWS, _TALLEST_GAP = 24, 14, 20, 64
_SWEEPS, _LONGEST_WAIT = 4, 12


class Link(NamedTuple):
    source: int
    port: int
    """Which output of the source it is. The links of one output share a line for as long as they can."""
    target: int


@dataclass(eq=False)
class Place:
    """A box, or where a line passes a row. `x` is its middle and `y` its top."""

    row: int
    width: float = 0
    height: float = 0
    above: list[Place] = field(default_factory=list)
    below: list[Place] = field(default_factory=list)
    order: int = -1
    x: float = 0
    y: float = 0
    floor: float = 0
    """The bottom of its row."""


def rows_of(count: int, links: Sequence[Link]) -> list[int]:
    """Each box goes as high as it can, but an input's own chain, and a box far ahead of its readers, go as low."""
    sources: list[set[int]] = [set() for _ in range(count)]
    targets: list[set[int]] = [set() for _ in range(count)]
    for source, _, target in links:
        sources[target].add(source)
        targets[source].add(target)
    rows, waits = [0] * count, [True] * count
    for box in range(count):
        rows[box] = max((rows[source] + 1 for source in sources[box]), default=0)
        waits[box] = all(waits[source] and len(targets[source]) == 1 for source in sources[box])
    for box in reversed(range(count)):
        latest = min((rows[target] - 1 for target in targets[box]), default=rows[box])
        if waits[box] or (len(sources[box]) == 1 and latest - rows[box] > _LONGEST_WAIT):
            rows[box] = latest
    return rows


def arrange(boxes: Sequence[Place], links: Sequence[Link]) -> tuple[list[list[Place]], float, float]:
    """Gives the boxes their `x` and `y`. Returns the places that each link passes, and the width and height."""
    lines: dict[tuple[int, int], list[Place]] = {}
    routes = []
    for source, port, target in links:
        line, span = lines.setdefault((source, port), [boxes[source]]), boxes[target].row - boxes[source].row
        while len(line) < span:
            line.append(Place(line[-1].row + 1))
            _join(line[-2], line[-1])
        _join(line[span - 1], boxes[target])
        routes.append(line[1:span])
    rows = _first_order(boxes)
    _untangle(rows)
    width = _spread(rows)
    top = 0.0
    for row in rows:
        floor = top + max(place.height for place in row)
        for place in row:
            place.y, place.floor = top, floor
        sideways = max((abs(place.x - other.x) for place in row for other in place.below), default=0)
        top = floor + min(_BETWEEN_ROWS + 1.5 * math.sqrt(sideways), _TALLEST_GAP)
    return routes, width, rows[-1][0].floor


def _join(upper: Place, lower: Place) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _first_order(boxes: Sequence[Place]) -> list[list[Place]]:
    """Depth first from the ends, which leaves operands in their order and a tree without crossings."""
    rows: dict[int, list[Place]] = {}
    pending = sorted((box for box in reversed(boxes) if not box.below), key=lambda box: box.row)
    while pending:
        if (place := pending.pop()).order < 0:
            row = rows.setdefault(place.row, [])
            place.order = len(row)
            row.append(place)
            pending += reversed(place.above)
    return [rows[number] for number in sorted(rows)]


def _number(row: list[Place]) -> None:
    for order, place in enumerate(row):
        place.order = order


def _crossings(rows: list[list[Place]]) -> int:
    count = 0
    for row in rows:
        ends: list[int] = []
        for end in (end for place in row for end in sorted(other.order for other in place.below)):
            count += len(ends) - bisect.bisect(ends, end)
            bisect.insort(ends, end)
    return count


def _untangle(rows: list[list[Place]]) -> None:
    """Sorts each row by where its neighbours are, downwards and upwards, and keeps the order that crosses least."""
    best, fewest = [list(row) for row in rows], _crossings(rows)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        for row in rows[:: -1 if sweep % 2 else 1]:
            pulls = {place: [item.order for item in (place.below if sweep % 2 else place.above)] for place in row}
            moved = iter(sorted(filter(pulls.get, row), key=lambda place: sum(pulls[place]) / len(pulls[place])))
            row[:] = [next(moved) if pulls[place] else place for place in row]
            _number(row)
        if (count := _crossings(rows)) < fewest:
            best, fewest = [list(row) for row in rows], count
    rows[:] = best
    for row in rows:
        _number(row)


def _columns(rows: list[list[Place]]) -> dict[Place, Place]:
    """The foot of the straight column that each place is in. The longest chain of boxes has the first claim."""
    feet = {place: place for row in rows for place in row}
    depth, reach = dict.fromkeys(feet, 0), dict.fromkeys(feet, 0)
    for place in feet:
        depth[place] = bool(place.width) + max((depth[other] for other in place.above), default=0)
    for place in reversed(feet):
        reach[place] = bool(place.width) + max((reach[other] for other in place.below), default=0)

    def claim(pair: tuple[Place, Place]) -> tuple[float, ...]:
        upper, lower = pair
        kind = (1, 2, 0)[bool(upper.width) + bool(lower.width)]
        aside = abs(upper.order - lower.above[(len(lower.above) - 1) // 2].order)
        return kind, -depth[upper] - reach[lower], -feet[lower].row, aside

    for row in reversed(rows):
        uppers: list[int] = []
        lowers: list[int] = []
        for upper, lower in sorted(((place, other) for place in row for other in place.below), key=claim):
            at = bisect.bisect(uppers, upper.order)
            is_clear_left = not at or (uppers[at - 1] < upper.order and lowers[at - 1] < lower.order)
            if is_clear_left and (at == len(lowers) or lower.order < lowers[at]):
                uppers.insert(at, upper.order)
                lowers.insert(at, lower.order)
                feet[upper] = feet[lower]
    return feet


def _spread(rows: list[list[Place]]) -> float:
    """Packs the columns to the left, and then lets each slide towards those that it is linked to."""
    feet = _columns(rows)
    lefts: dict[Place, dict[Place, float]] = {foot: {} for foot in feet.values()}
    rights: dict[Place, dict[Place, float]] = {foot: {} for foot in lefts}
    linked: dict[Place, list[Place]] = {foot: [] for foot in lefts}
    for left, right in (pair for row in rows for pair in itertools.pairwise(row)):
        gap = (left.width + right.width) / 2 + (_BETWEEN_BOXES if left.width and right.width else _BETWEEN_LINES)
        first, second = feet[left], feet[right]
        lefts[second][first] = rights[first][second] = max(gap, lefts[second].get(first, 0))
    for place, foot in feet.items():
        linked[foot] += [feet[other] for other in (*place.above, *place.below) if feet[other] is not foot]
    order = list(graphlib.TopologicalSorter(lefts).static_order())
    for foot in order:
        foot.x = max((other.x + gap for other, gap in lefts[foot].items()), default=0)
    for foot in [*reversed(order), *order] * _SWEEPS:
        if linked[foot]:
            wish = statistics.median(other.x for other in linked[foot])
            wish = max([wish, *(other.x + gap for other, gap in lefts[foot].items())])
            foot.x = min([wish, *(other.x - gap for other, gap in rights[foot].items())])
    margin = min(foot.x - place.width / 2 for place, foot in feet.items())
    for place, x in [(place, foot.x - margin) for place, foot in feet.items()]:
        place.x = x
    return max(place.x + place.width / 2 for place in feet)

"""Added trees in a plain form, which solvers grow and each library's writer takes.

Trees read a *table*: a matrix of the shape (n_rows, n_columns), with NaN for a missing
value and a code for a category.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from skboost._utils.backend import HostArray


@dataclass(frozen=True)
class Cut:
    """Sends a row right if its value is above ``threshold``, or among ``categories``.

    A missing value goes right if ``missing_right``, which it never does in a cut on
    categories. Against float32 values, the threshold is rounded to float32 too.
    """

    column: int
    threshold: float = 0.0
    missing_right: bool = False
    categories: tuple[int, ...] = ()

    def goes_right(self, values: HostArray) -> HostArray:
        """Mark the values of the column that go right."""
        if self.categories:
            return np.isin(values, self.categories)
        return (
            ~(values <= self.threshold)
            if self.missing_right
            else values > self.threshold
        )


def float32_boundary(value: float) -> float:
    """Return a threshold that parts float32 numbers where this one does.

    It is the largest float64 that rounds to a float32 of at most ``value``. So a row
    takes the same way whether or not it is rounded first.
    """
    below = np.float32(value)
    if float(below) > value:
        below = np.nextafter(below, -np.inf)
    middle = (float(below) + float(np.nextafter(below, np.inf))) / 2
    return middle if np.float32(middle) == below else math.nextafter(middle, -math.inf)


#: The rows that each cut sends right, where it is paired with True, or else left.
Box = tuple[tuple[Cut, bool], ...]


def rows_in(box: Box, table: HostArray) -> tuple[HostArray, list[int]]:
    """Return the rows that lie in a box, and how many each cut leaves out."""
    rows, left_out = np.arange(len(table)), []
    for cut, right in box:
        stays = cut.goes_right(table[:, cut.column][rows]) == right
        left_out.append(len(rows) - int(stays.sum()))
        rows = rows[stays]
    return rows, left_out


@dataclass(frozen=True, repr=False, eq=False)
class Tree:
    """Nodes level by level, whose leaves add their ``values`` to one output.

    ``cuts`` is None at a leaf. The i-th cut has the children 2i + 1 and 2i + 2.
    ``counts`` are the rows in each leaf. Both arrays are 0 at the other nodes. A tree
    that ``is_rule`` was not learned, and so says nothing of which columns matter.
    """

    output: int
    cuts: tuple[Cut | None, ...]
    values: HostArray
    counts: HostArray
    is_rule: bool = False

    @classmethod
    def leaf(cls, output: int, value: float = 0.0, count: int = 1) -> Self:
        """Return a tree without a cut."""
        return cls(output, (None,), np.array([value]), np.array([count]))

    @classmethod
    def linked(
        cls,
        output: int,
        cuts: Sequence[Cut | None],
        children: Sequence[Sequence[int]],
        values: HostArray,
        counts: HostArray,
    ) -> Self:
        """Put in order the nodes that the first one leads to."""
        order = [0]
        for node in order:
            order.extend(children[node] if cuts[node] else ())
        leaves = np.array([cuts[node] is None for node in order])
        ordered = tuple(cuts[node] for node in order)
        return cls(output, ordered, values[order] * leaves, counts[order] * leaves)

    def children(self) -> dict[int, tuple[int, int]]:
        """Return the left and the right child of each node that has a cut."""
        inner = (node for node, cut in enumerate(self.cuts) if cut)
        return {node: (2 * i + 1, 2 * i + 2) for i, node in enumerate(inner)}

    def totals(self, at_leaves: HostArray) -> HostArray:
        """Return for each node the sum over the leaves below it."""
        sums = at_leaves.copy()
        for node, (left, right) in reversed(self.children().items()):
            sums[node] = sums[left] + sums[right]
        return sums

    def apply(self, table: HostArray) -> HostArray:
        """Return each row's leaf."""
        leaves, children = np.empty(len(table), dtype=np.intp), self.children()
        pending = [(0, np.arange(len(table)))]
        while pending:
            node, rows = pending.pop()
            if (cut := self.cuts[node]) is None:
                leaves[rows] = node
            elif len(rows):
                right = cut.goes_right(table[:, cut.column][rows])
                pending += zip(children[node], (rows[~right], rows[right]), strict=True)
        return leaves

    def pruned(self) -> Self:
        """Return the tree with one leaf for each branch that adds nothing."""
        adds = self.totals(np.abs(self.values)) > 0
        cuts = [cut if adds[node] else None for node, cut in enumerate(self.cuts)]
        children = self.children()
        links = [children.get(node, ()) for node in range(len(cuts))]
        return self.linked(
            self.output, cuts, links, self.values, self.totals(self.counts)
        )

    def within(self, box: Box, left_out: Sequence[int]) -> Self:
        """Return a tree that is this one in the box, and 0 outside it."""
        cuts, values, counts = list(self.cuts), list(self.values), list(self.counts)
        for (cut, right), n_rows in zip(box[::-1], left_out[::-1], strict=True):
            # The cut comes first, and its leaf of 0 beside the root so far.
            place = 0 if right else 1
            cuts = [cut, *cuts[:place], None, *cuts[place:]]
            values = [0.0, *values[:place], 0.0, *values[place:]]
            counts = [0, *counts[:place], n_rows, *counts[place:]]
        return type(self)(self.output, tuple(cuts), np.array(values), np.array(counts))

    def outside(self, boxes: Sequence[Box]) -> Self:
        """Return a tree that is 0 in the boxes, and this one everywhere else.

        Each leaf that a box reaches into is cut further, by the boxes' own cuts.
        """
        cuts: list[Cut | None] = []
        values, counts, children = [], [], self.children()
        # Each entry: a node of this tree, the boxes that reach there with the cuts that
        # are still open, and whether the node's rows are counted there.
        pending = deque([(0, list(boxes), True)])
        while pending:
            node, near, counted = pending.popleft()
            cut, value = self.cuts[node], self.values[node] * (() not in near)
            if cut is None and value and near:
                cut = _middle_cut(near)
            cuts.append(cut)
            values.append(0.0 if cut else value)
            counts.append(0 if cut else self.counts[node] * counted)
            if cut:
                sides = [_on_side(near, (cut, right)) for right in (False, True)]
                emptier = len(sides[1]) < len(sides[0])
                for right, child in enumerate(children.get(node, (node, node))):
                    keeps_rows = counted and (child != node or right == emptier)
                    pending.append((child, sides[right], keeps_rows))
        return type(self)(self.output, tuple(cuts), np.array(values), np.array(counts))

    def statistics(self) -> tuple[HostArray, HostArray, HostArray]:
        """Return each node's rows, mean value, and the sum of squares that it splits.

        SHAP divides by a node's rows, so an empty leaf counts as one.
        """
        at_leaves = np.maximum(self.counts, [cut is None for cut in self.cuts])
        counts = self.totals(at_leaves)
        means = self.totals(at_leaves * self.values) / counts
        gains = np.zeros(len(counts))
        for node, pair in () if self.is_rule else self.children().items():
            gains[node] = sum(counts[i] * (means[i] - means[node]) ** 2 for i in pair)
        return counts, means, gains


def _middle_cut(boxes: list[Box]) -> Cut:
    """Return the median cut on the column that the boxes cut most often."""
    cuts = [cut for box in boxes for cut, _ in box]
    column = Counter(cut.column for cut in cuts).most_common(1)[0][0]
    own = sorted((c for c in cuts if c.column == column), key=lambda c: c.threshold)
    return own[len(own) // 2]


def _on_side(boxes: list[Box], side: tuple[Cut, bool]) -> list[Box]:
    """Return the boxes that reach one side of a cut, less the cuts that it settles."""
    found = []
    for box in boxes:
        settled = [
            _settles(side, each) if each[0].column == side[0].column else None
            for each in box
        ]
        if False not in settled:
            found.append(
                tuple(each for each, s in zip(box, settled, strict=True) if not s)
            )
    return found


@lru_cache(maxsize=2**16)
def _settles(side: tuple[Cut, bool], other: tuple[Cut, bool]) -> bool | None:
    """Tell whether all values on a side lie on the other, or none do. None is some."""
    values = [-math.inf, math.nan]
    for cut, _ in side, other:
        ends = cut.threshold, math.nextafter(cut.threshold, math.inf)
        values += cut.categories or ends
    here, there = (
        cut.goes_right(np.array(values)) == right for cut, right in (side, other)
    )
    return True if there[here].all() else None if there[here].any() else False


@dataclass(frozen=True, repr=False, eq=False)
class Round:
    """At most one tree for each output. A box names the ``row`` that it fixes."""

    trees: tuple[Tree, ...]
    row: int | None = None
    box: Box = ()

    def change(self) -> HostArray:
        """Return what a box adds to each output."""
        return np.array([tree.values.sum() for tree in self.trees])

    def with_values(self, values: Sequence[HostArray]) -> Self:
        """Return trees of the same shapes, with other values."""
        pairs = zip(self.trees, values, strict=True)
        return replace(self, trees=tuple(replace(t, values=v) for t, v in pairs))


def box_round(
    box: Box, change: HostArray, rows: HostArray | None = None, row: int | None = None
) -> Round:
    """Return a tree for each output, which adds that output's ``change`` in the box.

    The nodes count these ``rows`` of a table, if there are any.
    """
    inside, left_out = ([0], [0] * len(box)) if rows is None else rows_in(box, rows)
    unit = Tree.leaf(0, 1.0, len(inside)).within(box, left_out)
    trees = (
        replace(unit, output=k, values=value * unit.values, is_rule=True)
        for k, value in enumerate(change)
    )
    return Round(tuple(trees), row, box)


@dataclass(frozen=True, eq=False)
class AddedTrees:
    """A step of the solver. Steps that share a round add up in its leaves."""

    rounds: tuple[Round, ...] = ()
    # Else a NumPy number would take a step for an array.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"AddedTrees(n_rounds={len(self.rounds)})"

    def __rmul__(self, factor: float) -> Self:
        scaled = (
            r.with_values([factor * t.values for t in r.trees]) for r in self.rounds
        )
        return type(self)(tuple(scaled) if factor else ())

    def __add__(self, other: Self) -> Self:
        merged: dict[int, Round] = {}
        for each in self.rounds + other.rounds:
            shape = id(each.trees[0].cuts)
            if twin := merged.get(shape):
                pairs = zip(each.trees, twin.trees, strict=True)
                each = each.with_values([a.values + b.values for a, b in pairs])
            merged[shape] = each
        return type(self)(tuple(merged.values()))

    def trees(self) -> Iterator[Tree]:
        """Yield every tree that adds anything."""
        return (
            tree for each in self.rounds for tree in each.trees if tree.values.any()
        )

    def with_cuts(self, changed: Callable[[Cut], Cut]) -> Self:
        """Return the same trees with every cut changed."""

        def of_tree(tree: Tree) -> Tree:
            return replace(tree, cuts=tuple(cut and changed(cut) for cut in tree.cuts))

        rounds = (
            Round(
                tuple(map(of_tree, r.trees)),
                r.row,
                tuple((changed(c), s) for c, s in r.box),
            )
            for r in self.rounds
        )
        return type(self)(tuple(rounds))

    def cuts(self) -> Iterator[Cut]:
        """Yield every cut."""
        return (
            cut for r in self.rounds for tree in r.trees for cut in tree.cuts if cut
        )

    def by_output(self, n_outputs: int) -> list[list[Tree]]:
        """Return for each output its tree of every round, which may be a leaf of 0."""
        rounds = [{t.output: t for t in r.trees if t.values.any()} for r in self.rounds]
        return [[r.get(k) or Tree.leaf(k) for r in rounds] for k in range(n_outputs)]

    def leaf_values(self) -> HostArray:
        """Return the values of all the leaves."""
        values = (t.values[[cut is None for cut in t.cuts]] for t in self.trees())
        return np.concatenate([np.zeros(0), *values])

    def changes(self, table: HostArray, n_outputs: int) -> HostArray:
        """Return what the trees add to the scores: (n_outputs, n_rows)."""
        changes = np.zeros((n_outputs, len(table)))
        for tree in self.trees():
            changes[tree.output] += tree.values[tree.apply(table)]
        return changes

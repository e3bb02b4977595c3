"""Rows that have to come out right, each by a tree of one box."""

from dataclasses import dataclass, replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.solvers.trees.boxes import Boxes, Windows
from skboost._llboost.solvers.trees.problem import TreeProblem
from skboost._llboost.solvers.trees.tree import AddedTrees, Box, Round, Tree, rows_in


class Inseparable(Exception):
    """No cut parts these ``fixed`` and ``protected`` rows, whose promises clash."""

    def __init__(self, fixed: HostArray, protected: HostArray) -> None:
        self.fixed, self.protected = fixed, protected


@dataclass(frozen=True)
class BoxTree:
    """A box, a tree that adds 1 in it, and the fixed and protected rows that it holds.

    Those are all copies of the row that it was drawn for.
    """

    box: Box
    windows: Windows
    tree: Tree
    fixed: HostArray
    protected: HostArray


class Fixer:
    """Adds to any step the boxes that make the rows of ``table`` keep ``constraint``.

    A box holds no other known row but copies of its own. So one shape serves every
    step, and a fix changes no more than it has to. An error of ``slack`` is none.
    """

    def __init__(
        self,
        problem: TreeProblem,
        table: HostArray,
        constraint: LinearConstraint,
        slack: float,
    ) -> None:
        self._table, self._constraint, self._slack = table, constraint, slack
        self._protected, self._n_outputs = problem.protected, len(problem.new.scores)
        known = [problem.protected.table, table, problem.new.table]
        self._known = np.asfortranarray(np.vstack(known))
        kinds = problem.categorical, problem.encoded
        self._boxes = Boxes(self._known, len(known[0]), *kinds, len(table))
        self._shapes: dict[int, BoxTree] = {}

    def added_to(self, step: AddedTrees, spare: HostArray) -> AddedTrees:
        """Return the step with boxes, which give a ``spare`` lead where they can."""
        changes, rounds = step.changes(self._table, self._n_outputs), []
        for row in range(len(self._table)):
            if not (least := self._needed(row, changes[:, row], 0.0)).any():
                continue
            needed = self._needed(row, changes[:, row], spare[row])
            if self._clash(row, changes, needed):
                needed = least
                if clash := self._clash(row, changes, needed):
                    raise clash
            shape = self._shape(row)
            changes[:, shape.fixed] += needed[:, None]
            rounds.append(_round(int(shape.fixed[0]), shape.box, shape.tree, needed))
        # The sum merges the rounds of copies, which share their box.
        return step + AddedTrees(tuple(rounds))

    def narrowed(self, step: AddedTrees, level: int) -> AddedTrees:
        """Return a step that is made of boxes, with each narrowed to that level."""
        rounds = []
        for each in step.rounds:
            assert each.row is not None
            wide, row = self._shape(each.row), self._table[each.row]
            box = self._boxes.narrowed(row, wide.box, wide.windows, level)
            change = np.array([tree.values.sum() for tree in each.trees])
            rounds.append(_round(each.row, box, self._tree(box)[0], change))
        return AddedTrees(tuple(rounds))

    def _needed(self, row: int, change: HostArray, extra: float) -> HostArray:
        """Return what a row's scores still have to gain."""
        total = np.r_[change, 0.0]  # the last stands for no output
        for _ in change:
            worst = self._constraint.inequalities(np.array([row]), total[:-1, None])
            up, down = worst.up.item(), worst.down.item()
            lack = (worst.bounds + worst.cushions).item() - (total[up] - total[down])
            if lack <= self._slack:
                break
            # Raising its own class wins against every rival, with one tree.
            total[down if up < 0 else up] += (lack + extra) * (-1 if up < 0 else 1)
        return total[:-1] - change

    def _shape(self, row: int) -> BoxTree:
        if row not in self._shapes:
            box, windows = self._boxes.draw(self._table[row])
            tree, inside = self._tree(box)
            first = len(self._protected.table)
            protected, fixed, _ = np.split(
                inside, inside.searchsorted([first, first + len(self._table)])
            )
            shape = BoxTree(box, windows, tree, fixed - first, protected)
            self._shapes |= dict.fromkeys(shape.fixed.tolist(), shape)
        return self._shapes[row]

    def _tree(self, box: Box) -> tuple[Tree, HostArray]:
        """Return a tree that adds 1 in the box, and the known rows that lie there."""
        inside, left_out = rows_in(box, self._known)
        return Tree.leaf(0, 1.0, len(inside)).within(box, left_out), inside

    def _clash(
        self, row: int, changes: HostArray, step: HostArray
    ) -> Inseparable | None:
        """Return the error for copies of the row that cannot take this step."""
        shape, own, step = self._shape(row), changes[:, [row]], step[:, None]
        copies, protected = shape.fixed[shape.fixed != row], shape.protected
        if len(protected):
            before = np.repeat(own, len(protected), axis=1)
            protected = protected[
                self._protected.take(protected).overshoot(before, step) > 0
            ]
        if len(copies):
            old, new = (
                self._constraint.shortfalls(slice(None), each)[copies]
                for each in (changes, changes + step)
            )
            copies = copies[new > np.maximum(old, self._slack)]
        if len(copies) or len(protected):
            return Inseparable(np.r_[row, copies], protected)
        return None


def _round(row: int, box: Box, tree: Tree, change: HostArray) -> Round:
    """Return a tree for each output, which adds that output's ``change`` in the box."""
    trees = (
        replace(tree, output=k, values=value * tree.values, is_rule=True)
        for k, value in enumerate(change)
    )
    return Round(tuple(trees), row, box)

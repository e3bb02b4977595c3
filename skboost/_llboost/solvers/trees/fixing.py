"""Rows that have to come out right, each by a tree of one box."""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.solvers.trees.boxes import Boxes
from skboost._llboost.solvers.trees.problem import TreeProblem
from skboost._llboost.solvers.trees.tree import AddedTrees, Box, Round, Tree, rows_in


class Inseparable(Exception):
    """No cut parts these ``fixed`` and ``protected`` rows, whose promises clash."""

    def __init__(self, fixed: HostArray, protected: HostArray) -> None:
        self.fixed, self.protected = fixed, protected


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
        self._boxes = Boxes(self._known, problem.categorical)
        self._shapes: dict[int, tuple[Box, Tree, HostArray, HostArray]] = {}

    def added_to(self, step: AddedTrees, spare: HostArray) -> AddedTrees:
        """Return the step with boxes, which give a ``spare`` lead where they can."""
        changes, rounds = step.changes(self._table, self._n_outputs), []
        for row in range(len(self._table)):
            if not (least := self._needed(row, changes[:, row], 0.0)).any():
                continue
            box, tree, copies, _ = self._shape(row)
            needed = self._needed(row, changes[:, row], spare[row])
            if self._clash(row, changes, needed):
                needed = least
                if clash := self._clash(row, changes, needed):
                    raise clash
            changes[:, copies] += needed[:, None]
            trees = (
                replace(tree, output=k, values=value * tree.values)
                for k, value in enumerate(needed)
            )
            rounds.append(Round(tuple(trees), row, box))
        return step + AddedTrees(tuple(rounds))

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

    def _shape(self, row: int) -> tuple[Box, Tree, HostArray, HostArray]:
        """Return a row's box, its tree of 1, and its fixed and protected copies."""
        if row not in self._shapes:
            box = self._boxes.around(self._table[row])
            inside, left_out = rows_in(box, self._known)
            tree = Tree.leaf(0, 1.0, len(inside)).within(box, left_out)
            protected = inside[inside < len(self._protected.table)]
            self._shapes[row] = box, tree, rows_in(box, self._table)[0], protected
        return self._shapes[row]

    def _clash(
        self, row: int, changes: HostArray, step: HostArray
    ) -> Inseparable | None:
        """Return the error for copies of the row that cannot take this step."""
        _, _, copies, protected = self._shape(row)
        copies, own, step = copies[copies != row], changes[:, [row]], step[:, None]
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

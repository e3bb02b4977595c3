"""Fixing rows of a head with very many classes, of which few have to move."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray, block_slices
from skboost._llboost.constraints.findings import Findings
from skboost._llboost.data.samples import Sample
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.convex import ConvexSolver
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.head import LinearHead
from skboost._llboost.heads.linear.models import make_head

# The leading classes that join for each protected row, and for each that is fixed.
PER_PROTECTED, PER_FIXED = 2, 64


class FewClassesSolver(Solver):
    """Solves for a head of those classes that lead some row, and moves no other.

    That leaves constraints out. So a conflict is a real one, and a step that passes
    the check on the whole model is the least one there too.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        head = job.head
        self._classes = np.union1d(self._leading(None), head.encode(head.new.sample.y))
        self._narrow()

    @staticmethod
    def suits(head: Head) -> bool:
        """Tell whether there are only rows to fix, and most classes can be left out."""
        if not isinstance(head, LinearHead) or head.classes is None or head.multilabel:
            return False
        old, only_fixes = head.protected, head.new.sample.marks("must_fix").all()
        at_hand = old.has_rows and not old.is_sample
        return bool(at_hand and only_fixes) and 2 * _most_classes(head) < head.n_outputs

    @classmethod
    def backend(cls, head: Head, settings: Settings) -> AbstractContextManager[Backend]:  # type: ignore[override]
        smaller = copy.copy(head)
        smaller.n_outputs = _most_classes(head)
        return ConvexSolver.backend(smaller, settings)

    def learn(self) -> Patch:
        return Patch()

    def fix(self, patch: Patch) -> Patch:
        patch = self._solver.fix(replace(patch, step=None))
        if patch.step is None:
            return patch
        step = np.zeros((self.job.head.n_outputs, patch.step.shape[1]))
        step[self._classes] = patch.step
        return replace(patch, step=step)

    def add(self, patch: Patch, findings: Findings) -> Patch | None:
        classes = np.union1d(self._classes, self._leading(patch.step))
        if len(classes) == len(self._classes):
            return None
        self._classes = classes
        self._narrow()
        return self.fix(patch)

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        yield patch  # which is the least that fixes the rows already

    def _leading(self, step: HostArray | None) -> HostArray:
        """Return the classes that score highest on some row, after that step."""
        head, found = self.job.head, []
        for rows, n in ((head.protected, PER_PROTECTED), (head.new, PER_FIXED)):
            for block in block_slices(rows.matrix.shape[0], head.n_outputs):
                part = rows.matrix[block]
                scores = head.scores(HeadRows(Sample(part), part, part)).T
                if step is not None:
                    moved, width = step[self._classes], part.shape[1]
                    change = part @ moved[:, :width].T + moved[:, width:].sum(axis=1)
                    scores[:, self._classes] += change
                found.append(np.argpartition(scores, -n)[:, -n:].flatten())
                found.append(scores.argmax(axis=1))  # the label, however many tie
        return np.concatenate(found)

    def _narrow(self) -> None:
        """Pose the problem on the classes so far."""
        job, head = self.job, self.job.head
        assert isinstance(head, LinearHead)
        weights = head.weights[self._classes]
        coef = weights[:, : head.new.matrix.shape[1]]
        intercept = weights[:, -1] if head.has_intercept else None
        model = make_head(coef, intercept, self._classes)
        old = replace(head.protected.sample, X=head.protected.matrix)
        y = head.encode(head.new.sample.y)
        new = replace(head.new.sample, X=head.new.matrix, y=y)
        gamma = "auto" if job.gamma is None else job.gamma
        settings = replace(
            job.settings, gamma=gamma, scoring=None, in_passes=False, uses_protect=False
        )
        narrow = LinearHead(model, old, new, settings)
        # The solver has to leave room for the whole model's rounding.
        narrow.precision, narrow.terms = head.precision, head.terms
        self._solver = solver = ConvexSolver(Job.of(narrow, settings, job.backend))
        self.guarantee, self.promises = solver.guarantee, solver.guarantee.promises(job)


def _most_classes(head: Head) -> int:
    return PER_PROTECTED * head.protected.n_rows + PER_FIXED * len(head.new.sample)

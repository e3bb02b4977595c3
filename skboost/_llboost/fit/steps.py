"""From the learned step to one that fixes the given rows and suits all stored ones."""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.constraints.findings import Findings
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit import conflicts
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.fit.problem import Posed
from skboost._llboost.fit.solve import Found, starting_gamma
from skboost._llboost.fit.working_set import WorkingSet
from skboost._llboost.heads.base import Head
from skboost._llboost.solvers.convex.fixing import TooFar, fix_rows
from skboost._llboost.solvers.convex.projection import Infeasible


class Steps:
    """Holds in ``found`` the best step for the rows that the solver knows so far."""

    def __init__(
        self,
        head: Head,
        posed: Posed,
        guarantee: Guarantee,
        settings: Settings,
        learned: Found,
    ) -> None:
        self.head, self.posed, self.guarantee = head, posed, guarantee
        self.settings, self.found = settings, learned
        self._learned, self._working = learned.point, WorkingSet(head, posed)
        self._gamma = None
        if settings.gamma != "auto":
            self._gamma = starting_gamma(head, settings.gamma)
        if posed.fixed is not None:
            self._take(self._fixed())

    def mend(self, findings: Findings) -> HostArray | None:
        """Solve again with the rows that a pass found; None if that cannot help."""
        step = None
        while self._working.grow(findings):
            if self._learned is not None:
                assert self.found.constrain is not None
                self._learned = self.found.constrain(self._working.sets[-1])
            self._take(self._learned if self.posed.fixed is None else self._fixed())
            findings = self._working.check_next(step := self.found.perturbation)
        return step

    def _take(self, point: Array) -> None:
        if point.size and (step := self.posed.coordinates.lift(point)).any():
            radius = float(np.linalg.norm(step)) if self._gamma is None else self._gamma
            self.found = replace(self.found, gamma=radius, perturbation=step)

    def _fixed(self) -> Array:
        """Move on from what was learned, by the least step that fixes the rows."""
        head, posed, start = self.head, self.posed, self._learned
        assert posed.fixed is not None
        assert posed.fixed_rows is not None
        problem, others = posed.problem, self._working.sets
        learned = None if start is None else problem.new
        if start is None:
            start = problem.backend.zeros(len(head.weights), posed.coordinates.size)
        try:
            return fix_rows(
                start, posed.fixed, problem.protected, learned, self._gamma, others
            )
        except Infeasible as error:
            rows = error.rows
            if others:
                rows = [rows[0], self._working.places(rows[2:])]
            if isinstance(error, TooFar):
                raise conflicts.too_far(
                    head, posed.fixed_rows, rows, self._gamma or 0.0, error.norm
                ) from None
            raise conflicts.clash(
                head, posed.fixed_rows, rows, self.guarantee, self.settings
            ) from None

"""Keeping promises to many rows, of which the solver sees only those that matter."""

import numpy as np

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.arrays.features import Features
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.data.samples import Sample
from skboost._llboost.fit.guarantee import linear_constraints
from skboost._llboost.fit.job import Job
from skboost._llboost.heads.base import HeadRows
from skboost._llboost.solvers.problem import FixedRows, PricedRows

MAX_SETS = 30
MIN_ROWS = 2000


class WorkingSet:
    """The protected rows that some check found to break a promise, or nearly.

    ``sets`` gains an entry each time that it grows, in the coordinates of ``priced``,
    and ``rows`` has their places.
    """

    def __init__(
        self, job: Job, promises: tuple[Constraint, ...], priced: PricedRows | None
    ) -> None:
        self.job, self.promises, self.priced = job, promises, priced
        self.sets: list[FixedRows] = []
        self.rows: list[HostArray] = []
        self._next = np.zeros(0, dtype=int)

    def grow(self, findings: Findings) -> bool:
        """Fetch a check's nearest rows; False if a solver can do no more about them."""
        head, backend, nearest = self.job.head, self.job.backend, findings.nearest
        seen_all = not head.protected.is_sample
        if seen_all or self.priced is None or len(self.sets) == MAX_SETS:
            return False
        unseen = ~np.isin(nearest.rows, np.concatenate([[-1], *self.rows]))
        if not (nearest.excess[unseen] > 0).any():
            return False
        # No more rows can bind than there are weights, and memory sets a limit too.
        layout = self.priced.features
        width = layout.matrix.shape[1] + layout.intercept
        most = max(MIN_ROWS, min(head.n_outputs * width // 2, 32 * width))
        rows, self._next, _ = map(
            np.sort, np.split(nearest.rows[unseen], [most, 2 * most])
        )
        fetched = self._fetch(rows)
        features = Features.of(
            fetched.matrix, backend, basis=layout.basis, intercept=layout.intercept
        )
        constraints = linear_constraints(self.promises, head.scores(fetched), backend)
        self.sets.append(FixedRows(features, constraints))
        self.rows.append(rows)
        return True

    def check_next(self, step: HostArray | None) -> Findings:
        """Check the near rows that ``grow`` had no room for, which may spare a pass."""
        head, rows = self.job.head, self._next
        if not len(rows):
            return Findings(0.0, 0, {})
        width = max(head.n_outputs, head.protected.matrix.shape[1])
        pairs = (
            (Outputs(head.scores(some)), Outputs(head.scores(some, step)))
            for some in (self._fetch(rows[b]) for b in block_slices(len(rows), width))
        )
        return check_outputs(pairs, self.job.link, self.promises).at(rows)

    def places(self, rows: list[HostArray]) -> HostArray:
        """Map some rows of each set to their places among all rows."""
        return np.concatenate(
            [own[some] for own, some in zip(self.rows, rows, strict=True)]
        )

    def _fetch(self, rows: HostArray) -> HeadRows:
        matrix = self.job.head.protected.fetch(rows)
        return HeadRows(Sample(matrix), matrix, matrix)

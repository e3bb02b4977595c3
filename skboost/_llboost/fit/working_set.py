"""Keeping promises to stored rows, of which the solver sees only those that matter."""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.stored import fetch_rows
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.fit.problem import Posed, linear_constraints
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.adapter import as_matrix
from skboost._llboost.solvers.problem import FixedRows

MAX_SETS = 30
MIN_ROWS = 2000


class WorkingSet:
    """The stored rows that some pass found to break a promise, or nearly.

    ``sets`` gains an entry each time that it grows, and ``rows`` has their places.
    """

    def __init__(self, head: Head, posed: Posed) -> None:
        self.head, self.posed = head, posed
        self.sets: list[FixedRows] = []
        self.rows: list[HostArray] = []
        self._next = np.zeros(0, dtype=int)

    def grow(self, findings: Findings) -> bool:
        """Fetch a pass's nearest rows; False if a solver can do no more about them."""
        head, protected = self.head, self.posed.problem.protected
        stored, nearest = head.protected.stored, findings.nearest
        if stored is None or protected is None or len(self.sets) == MAX_SETS:
            return False
        unseen = ~np.isin(nearest.rows, np.concatenate([[-1], *self.rows]))
        if not (nearest.excess[unseen] > 0).any():
            return False
        # No more rows can bind than there are weights, and memory sets a limit too.
        most = max(MIN_ROWS, min(head.weights.size // 2, 32 * head.weights.shape[1]))
        rows, self._next, _ = map(
            np.sort, np.split(nearest.rows[unseen], [most, 2 * most])
        )
        fetched, layout = self._fetch(rows), protected.features
        backend = layout.backend
        features = Features.of(
            fetched.matrix, backend, basis=layout.basis, intercept=layout.intercept
        )
        constraints = linear_constraints(
            self.posed.promises, head.scores(fetched), backend
        )
        self.sets.append(FixedRows(features, constraints))
        self.rows.append(rows)
        return True

    def check_next(self, step: HostArray | None) -> Findings:
        """Check the near rows that ``grow`` had no room for, which may spare a pass."""
        head, rows = self.head, self._next
        if not len(rows):
            return Findings(0.0, 0, {})
        blocks = block_slices(len(rows), max(head.weights.shape))
        pairs = (
            (Outputs(head.scores(some)), Outputs(head.scores(some, step)))
            for some in (self._fetch(rows[block]) for block in blocks)
        )
        found = check_outputs(pairs, self.posed.problem.link, self.posed.promises)
        return replace(
            found, nearest=replace(found.nearest, rows=rows[found.nearest.rows])
        )

    def _fetch(self, rows: HostArray) -> HeadRows:
        protected = self.head.protected
        return protected.with_matrix(
            as_matrix(fetch_rows(protected.all_features, rows))
        )

    def places(self, rows: list[HostArray]) -> HostArray:
        """Map some rows of each set to their places among all rows."""
        return np.concatenate(
            [own[some] for own, some in zip(self.rows, rows, strict=True)]
        )

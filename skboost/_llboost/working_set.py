"""Keeping promises to stored rows, of which the solver sees only those that matter."""

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.stored import fetch_rows
from skboost._llboost.findings import Findings
from skboost._llboost.heads.base import Head
from skboost._llboost.heads.opened import as_matrix
from skboost._llboost.posing import Posed, linear_constraints
from skboost._llboost.solvers.problem import FixedRows

MAX_PASSES = 20
MIN_ROWS = 2000


class WorkingSet:
    """The stored rows that some pass found to break a promise, or nearly.

    ``sets`` has one entry for each pass, and ``rows`` their places among all rows.
    """

    def __init__(self, head: Head, posed: Posed) -> None:
        self.head, self.posed = head, posed
        self.sets: list[FixedRows] = []
        self.rows: list[HostArray] = []

    def grow(self, findings: Findings) -> bool:
        """Fetch a pass's nearest rows; False if a solver can do no more about them."""
        head, protected = self.head, self.posed.problem.protected
        stored, nearest = head.protected.stored, findings.nearest
        if stored is None or protected is None or len(self.sets) == MAX_PASSES:
            return False
        unseen = ~np.isin(nearest.rows, np.concatenate([[-1], *self.rows]))
        if not (nearest.excess[unseen] > 0).any():
            return False
        # No more rows can bind than there are weights, and memory sets a limit too.
        most = max(MIN_ROWS, min(head.weights.size // 2, 32 * head.weights.shape[1]))
        rows = np.sort(nearest.rows[unseen][:most])
        matrix, backend = (
            as_matrix(fetch_rows(stored.matrix, rows)),
            protected.features.backend,
        )
        scores = head.scores(head.protected.with_matrix(matrix))
        layout = protected.features
        features = Features.of(
            matrix, backend, basis=layout.basis, intercept=layout.intercept
        )
        constraints = linear_constraints(self.posed.promises, scores, backend)
        self.sets.append(FixedRows(features, constraints))
        self.rows.append(rows)
        return True

    def places(self, rows: list[HostArray]) -> HostArray:
        """Map some rows of each set to their places among all rows."""
        return np.concatenate(
            [own[some] for own, some in zip(self.rows, rows, strict=True)]
        )

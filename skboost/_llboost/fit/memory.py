"""What a job will cost, known before it starts."""

from dataclasses import dataclass
from typing import Self

from scipy import sparse

from skboost._llboost.arrays.backend import Backend
from skboost._llboost.arrays.rows import count_entries
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.coordinates import SMALL_SPARSE_SIDE
from skboost._llboost.heads.base import WeightsHead
from skboost._llboost.subspace.sources import check_subspace_fits, subspace_entries


@dataclass(frozen=True)
class Cost:
    """The sizes of one fit.

    ``n_entries`` counts the stored entries of the protected rows. ``n_constrained`` of
    those rows stay in the solver, and ``n_held`` directions are known to leave it.
    The protected rows may be a sample of ``n_stored``.
    """

    n_protected: int
    n_entries: int
    n_constrained: int
    n_stored: int
    n_new: int
    n_features: int
    n_held: int
    n_outputs: int
    is_sparse: bool
    is_classifier: bool
    is_convex: bool
    learns: bool
    settings: Settings

    @classmethod
    def foresee(cls, head: WeightsHead, settings: Settings, *, convex: bool) -> Self:
        """Size a job up from shapes alone, taking the rows to be of full rank."""
        matrix, rank, preserve = head.protected.matrix, settings.rank, settings.preserve
        n_protected, width = matrix.shape
        free = preserve == "labels" or settings.max_drift is not None
        free = free or (
            preserve == "auto" and (rank is not None or n_protected > width)
        )
        priced = convex and rank is not None
        is_classifier = head.classes is not None
        row_by_row = free or (priced and is_classifier and head.protected.has_rows)
        return cls(
            n_protected=n_protected,
            n_entries=count_entries(matrix),
            n_constrained=n_protected * row_by_row,
            n_stored=head.protected.n_rows,
            n_new=head.new.matrix.shape[0],
            n_features=width,
            n_held=n_protected * (not free)
            if rank is None
            else min(int(rank), n_protected),
            n_outputs=head.n_outputs,
            is_sparse=sparse.issparse(matrix),
            is_classifier=is_classifier,
            is_convex=convex,
            learns=not head.new.sample.marks("must_fix").all(),
            settings=settings,
        )

    @property
    def flops(self) -> float:
        """The work that a GPU would take over, which is none of the sparse."""
        if self.is_sparse:
            return 0.0
        n, n_old, width = self.n_new, self.n_stored, self.n_features
        n_products = 1000 if self.is_convex else self.settings.n_candidates / 10
        search = n_products * self.n_outputs * n * min(n, width)
        return 2.0 * (n_old * width * min(n_old, width) + search)

    @property
    def n_bytes(self) -> int:
        """The peak of memory beyond the input, from counts of float64 arrays."""
        width, k, n_old = self.n_features, self.n_outputs, self.n_constrained
        convex, n = self.is_convex, self.n_new + n_old
        size = min(n, max(0, width - self.n_held))
        # The convex solver leaves many protected rows as they are.
        n_formed = self.n_new if convex and n > width else n
        squares = 5 * size**2 + (0 if self.is_sparse else n_formed * width)
        if self._stays_sparse:
            size, n_formed, squares = min(width, self.n_entries), 0, 4 * self.n_entries
        folds = (
            4 if convex and self.settings.gamma == "auto" and self.is_classifier else 1
        )
        search = (
            n_formed * size * 2
            + k * (2 * self.n_new + (5 if self.is_classifier else 0) * n_old)
            + k * size * (30 * folds if self.learns else 8)
            + convex * (2 * min(n * width, 2**18) + folds * min(k * n, 2**19))
        )
        return 8 * (max(self._subspace_entries, search, squares) + 8 * k * width)

    def check_fits(self, backend: Backend) -> None:
        """Refuse a job that needs more memory than the device has."""
        if self._subspace_entries:
            check_subspace_fits(
                self.n_protected, self.n_features, self.n_entries, backend
            )
        if self.n_constrained > self.n_new:
            remedy = (
                f"Most of that is for constraining {self.n_constrained:,} protected "
                "rows. Protect fewer, or give dense rows to the convex solver, which "
                "reads them in blocks."
            )
        else:
            remedy = (
                f"Memory grows with the {self.n_new:,} new rows, times "
                f"{self.n_features:,} features and {self.n_outputs:,} output(s). Use "
                "fewer new rows or features."
            )
        backend.require_memory("This fit", self.n_bytes, remedy)

    @property
    def _stays_sparse(self) -> bool:
        side = min(self.n_new + self.n_constrained, self.n_features)
        iterative = self.is_classifier and self.is_convex
        free = self.n_constrained > 0 and self.settings.rank is None
        return self.is_sparse and iterative and free and side > SMALL_SPARSE_SIDE

    @property
    def _subspace_entries(self) -> int:
        if self.n_constrained and self.settings.rank is None:
            return 0
        return subspace_entries(self.n_protected, self.n_features, self.n_entries)

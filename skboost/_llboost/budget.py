"""What a job will cost, known before it starts."""

from dataclasses import dataclass

from skboost._llboost.device import Backend


@dataclass(frozen=True)
class Job:
    """The sizes of one boost.

    ``n_entries`` counts the stored entries of the protected rows. ``n_watched`` of
    those rows stay in the solver, and ``n_held`` directions are known to leave it.
    """

    n_protected: int
    n_entries: int
    n_watched: int
    n_validation: int
    n_features: int
    n_held: int
    n_outputs: int
    is_sparse: bool
    solver: str
    in_folds: bool
    keeps_labels: bool
    n_candidates: int

    @property
    def flops(self) -> float:
        """The work that a GPU would take over, which is none of the sparse."""
        if self.is_sparse:
            return 0.0
        n, n_old, width = self.n_validation, self.n_protected, self.n_features
        n_products = self.n_candidates / 10 if self.solver == "random" else 1000
        search = n_products * self.n_outputs * n * min(n, width)
        return 2.0 * (n_old * width * min(n_old, width) + search)

    @property
    def n_bytes(self) -> int:
        """The peak of memory beyond the input, from counts of float64 arrays."""
        n = self.n_validation + self.n_watched
        width, k = self.n_features, self.n_outputs
        size = min(n, max(0, width - self.n_held))
        convex, n_problems = self.solver == "convex", 6 if self.in_folds else 1
        per_output = 3 + convex * (n_problems + 8 * self.keeps_labels)
        search = (
            n * size * (4 if convex else 2)
            + n * k * per_output
            + k * size * 12 * n_problems
        )
        reduction = 5 * size**2 + (0 if self.is_sparse else n * width)
        subspace = _subspace_entries(self.n_protected, width, self.n_entries)
        return 8 * (max(subspace, search, reduction) + 8 * k * width)


def check_job_fits(job: Job, backend: Backend) -> None:
    """Refuse a job that needs more memory than the device has."""
    check_subspace_fits(job.n_protected, job.n_features, job.n_entries, backend)
    if job.n_watched > job.n_validation:
        remedy = (
            f"Most of that is for watching {job.n_watched:,} protected rows. "
            "Use a frozen head with protect=FeatureSubspace.from_array(rows) and a "
            "rank, which keeps outputs and not labels, or protect fewer rows."
        )
    else:
        cheaper = ", or a fixed gamma" if job.in_folds else ""
        remedy = (
            f"Memory grows with the {job.n_validation:,} validation rows, times "
            f"{job.n_features:,} features and {job.n_outputs:,} output(s). Use fewer "
            f"validation rows or features{cheaper}."
        )
    _require("This fit", job.n_bytes, backend, remedy)


def check_subspace_fits(
    n_rows: int, n_features: int, n_entries: int, backend: Backend
) -> None:
    """Refuse rows whose factorisation needs more memory than the device has."""
    _require(
        f"The subspace of {n_rows:,} rows of {n_features:,} features",
        8 * _subspace_entries(n_rows, n_features, n_entries),
        backend,
        "It grows with the square of the smaller of the two. Protect fewer rows, or "
        "reduce the features first.",
    )


def _subspace_entries(n_rows: int, n_features: int, n_entries: int) -> int:
    return 5 * min(n_rows, n_features) ** 2 + 3 * min(n_entries, n_features**2)


def _require(what: str, n_bytes: int, backend: Backend, remedy: str) -> None:
    if n_bytes > backend.memory:
        raise MemoryError(
            f"{what} would need about {n_bytes / 1e9:,.1f} GB, and {backend.name!r} "
            f"has {backend.memory / 1e9:,.1f} GB in all. {remedy}"
        )

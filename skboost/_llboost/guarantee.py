"""What the protected rows are promised, and what that leaves a solver to search."""

from dataclasses import dataclass

from skboost._llboost.device import HostArray
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.features import Features
from skboost._llboost.grouping import merge_copies
from skboost._llboost.judge import Judge
from skboost._llboost.probing import outputs_of, winners
from skboost._llboost.problem import Protected
from skboost._llboost.rows import Rows, stack_rows
from skboost._llboost.search_space import SearchSpace, find_search_space
from skboost._llboost.subspace import empty_subspace


@dataclass(frozen=True)
class Guarantee:
    """A search space, and the protected rows if the solver has to watch them.

    ``spectrum`` is that of the protected rows, unless they were never factorised.
    """

    space: SearchSpace
    watched: Protected | None
    keeps_labels: bool
    spectrum: HostArray | None


def choose_guarantee(
    judge: Judge,
    protected: Features,
    rank: float | None,
    preserve: str,
    solver: str,
    *,
    row_by_row: bool,
) -> Guarantee:
    """Resolve ``rank`` and ``preserve`` on the given rows.

    ``row_by_row`` says that the price of drift depends on each row's own outputs.
    """
    backend, intercept = judge.backend, judge.head.has_intercept
    validation = judge.features.matrix[judge.rows]
    nothing = empty_subspace(validation.shape[1] + intercept, backend)

    summarised, subspace, spectrum = protected.subspace, nothing, None
    if preserve != "labels" or rank is not None:
        # Weights decide which directions lead, but not what all of them span.
        weights = None if rank is None else protected.sample.weights
        summarised = summarised or FeatureSubspace._from_matrix(
            protected.matrix, weights, backend
        )
        subspace = summarised._directions(backend, intercept).leading(rank)
        spectrum = subspace.spectrum.copy()
    if subspace.exact or (preserve, solver) == ("outputs", "random"):
        space = find_search_space(Rows(validation, backend, intercept), subspace)
        if preserve != "auto" or space.size or rank is not None:
            return Guarantee(space, None, preserve == "labels", spectrum)
        subspace = nothing

    # Outside an exact null space the convex solver pays for the protected rows' drift,
    # and either solver may have to keep their labels.
    if row_by_row:
        matrix = protected.whole().matrix
        outputs = outputs_of(judge.head.estimator, matrix)
        order, totals, _, _ = merge_copies(matrix, winners(outputs), protected.weights)
        rows, watched = matrix[order], Protected(outputs[order].T, totals)
    else:
        assert summarised is not None
        summary = summarised._summary
        rows = summary.rows.astype(validation.dtype, copy=False)
        watched = Protected(None, summary.weights)
    both = Rows(stack_rows(validation, rows), backend, intercept)
    del validation, rows  # at scale, each is as large as the stack
    space = find_search_space(both, subspace)
    return Guarantee(space, watched, preserve != "outputs", spectrum)

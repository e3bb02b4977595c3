"""What every part of the random search is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.solvers.metrics import Scoring
from skboost._llboost.solvers.problem import NewRows, Problem
from skboost._llboost.subspace.search_space import SearchSpace


@dataclass(frozen=True)
class Search:
    """A problem whose features are formed in ``space``, and how to score a candidate.

    The only constraint that the search serves is that protected rows keep their labels.
    The new rows' groups must be their exact copies. ``progress`` takes the number of
    candidates drawn since its last call.
    """

    problem: Problem
    space: SearchSpace
    scoring: Scoring
    progress: Callable[[int], object] = lambda count: None

    @property
    def new(self) -> NewRows:
        """The rows that score a candidate."""
        return self.problem.new

    @property
    def backend(self) -> Backend:
        """Where to compute."""
        return self.problem.backend

    @property
    def kept_scores(self) -> HostArray | None:
        """The old scores of the rows that must keep their labels, if any must."""
        return None if self.problem.protected is None else self.problem.protected.scores

    @cached_property
    def features(self) -> Array:
        """The new rows' features, and then those of the rows that keep their labels."""
        new, protected = self.new.features.matrix, self.problem.protected
        if protected is None:
            return new
        return self.backend.xp.concat([new, protected.features.matrix])

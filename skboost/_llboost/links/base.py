"""What every link offers. Scores have the shape (..., n_outputs, n_rows)."""

from abc import ABC, abstractmethod
from typing import Any

from skboost._llboost.arrays.backend import Array, HostArray


class Link(ABC):
    """A convex loss on the new rows, and a price for the drift of protected ones.

    The price is the loss against the row's own ``mean``, which is its divergence from
    its old output. Where the rows are not at hand, or ``needs_rows`` is false, it is
    ``drift_curvature / 2`` times the squared change of its scores.
    """

    #: What judges a step where the user gives no scorer. None is the loss itself.
    scoring: str | None = None
    #: The name of a scorer that falls and rises with the loss, if there is one.
    loss_scoring: str | None = None
    needs_rows = True
    #: Whether the loss has nearly a corner, where short steps prove no convergence.
    has_corner = False
    drift_curvature: float

    @abstractmethod
    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        """Return each row's loss, and its gradient in the scores."""

    def curvature(self, scores: Array, xp: Any) -> Array:
        """Return each row's second derivative, averaged over the directions."""
        return xp.full_like(scores[0, :], self.drift_curvature)

    def coupling(self, scores: HostArray, weights: HostArray) -> HostArray | None:
        """Return the rows' mean Hessian over their mean curvature, or None for I."""
        return None

    def mean(self, scores: Array, xp: Any) -> Array:
        """Return the targets that these scores predict."""
        return scores

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        """Lay out values, or indices of classes, with a column for each row."""
        return encoded.T


class DecisionLink(Link):
    """A classifier's link. Labels and targets have the shape (n_decisions, n_rows)."""

    #: What scores are divided by to give log-odds.
    temperature: float

    @abstractmethod
    def decide(self, scores: Array) -> Array:
        """Return the labels that these scores predict."""

    @abstractmethod
    def leads(self, scores: Array, labels: Array, xp: Any) -> Array:
        """Return by how much each decision is right: (n_decisions, n_rows)."""

    @abstractmethod
    def contrasts(
        self, scores: HostArray, labels: HostArray, decisions: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return the output that raises one lead of each row, and the one that cuts it.

        Either is -1 where there is none.
        """

    def slope(self, scores: Array, targets: Array, factor: float, xp: Any) -> Array:
        """Return the derivative of each row's loss at ``factor * scores``, in that."""
        return xp.sum(self.loss(factor * scores, targets, xp)[1] * scores, axis=0)

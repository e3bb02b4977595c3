"""A head of weights, and the arrays that a search on it is given.

A ``Problem`` has the new and the protected rows in the coordinates of what is left to
search. ``Reduction`` chooses those, and maps a point back to a step. Scores and targets
have the shape (n_outputs, n_rows), and a point (n_outputs, size).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import sparse

from skboost._llboost.core.constraints import Constraint, Findings, LinearConstraint
from skboost._llboost.core.head import Head, ProtectedRows, Step
from skboost._llboost.core.links import Link
from skboost._llboost.linear import subspace
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.summary import summarise
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.containers import stack_rows
from skboost._utils.design_matrix import DesignMatrix, ScaledRows, Units

# Up to this many rows or columns, a dense Gram matrix serves sparse rows best.
SMALL_SPARSE_SIDE = 512


class ProtectedFeatures(ProtectedRows):
    """The protected rows of a head of weights. Subclasses do not hold them all."""

    def fetch(self, rows: HostArray) -> Any:
        """Return the features of these of all the rows."""
        return self.matrix[rows]

    def subspace(self, backend: Backend, *, weighted: bool) -> FeatureSubspace:
        """Summarise all the rows."""
        weights = self.sample.weights if weighted else None
        return FeatureSubspace(summarise(self.matrix, weights, backend))

    def gram_factor(self, link: Link, backend: Backend) -> tuple[Any, HostArray]:
        """Return weighted rows whose drift costs what that of all the rows does."""
        return self.matrix, self.sample.row_weights

    def screen(
        self, step: Step, promises: Sequence[Constraint], backend: Backend
    ) -> Findings:
        """Guess which rows that the solver has not seen a step would break."""
        return Findings(0.0, 0, {})


class WeightsHead(Head):
    """A head whose step is a matrix: ``step(x) = step @ [features(x), 1]``.

    It is added to ``weights``, of shape (n_outputs, n_features + has_intercept).
    """

    protected: ProtectedFeatures
    weights: HostArray
    has_intercept: bool
    #: None, unless the features were chosen to suit the protected rows, so that no
    #: direction needs holding and no column has units. Then, whether no step can move
    #: those rows at all.
    keeps_outputs: bool | None = None

    def between_protected(self, n_rows: int) -> HostArray | None:
        """Return features of rows between protected ones, unless those mix linearly."""
        return None


@dataclass(frozen=True)
class NewRows:
    """The rows to learn from, with the head's scores.

    ``groups`` counts from 0, and is shared by rows that must be held out together.
    """

    features: DesignMatrix
    scores: HostArray
    targets: HostArray
    weights: HostArray
    groups: HostArray

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, whose groups count from 0 again."""
        return type(self)(
            self.features.subset(rows),
            self.scores[:, rows],
            self.targets[:, rows],
            self.weights[rows],
            np.unique(self.groups[rows], return_inverse=True)[1],
        )


@dataclass(frozen=True)
class PenalisedRows:
    """Rows whose drift has a penalty, and may have constraints.

    Without ``scores`` the penalty is quadratic, and the rows may just stand for the
    real ones, whose Gram matrix they share.
    """

    features: DesignMatrix
    weights: HostArray
    scores: HostArray | None = None
    constraints: tuple[LinearConstraint, ...] = ()


@dataclass(frozen=True)
class ConstrainedRows:
    """Rows that are there only for their constraints."""

    features: DesignMatrix
    constraints: tuple[LinearConstraint, ...]


#: Rows whose constraints a projection keeps.
RowSet: TypeAlias = PenalisedRows | ConstrainedRows


@dataclass(frozen=True)
class Problem:
    """Rows in the same coordinates. ``protected`` is None if no step can move them."""

    link: Link
    new: NewRows
    protected: PenalisedRows | None = None

    @property
    def backend(self) -> Backend:
        """Where to compute."""
        return self.new.features.backend


@dataclass(frozen=True)
class Coordinates:
    """Each named matrix as features, and the map from a point to a perturbation."""

    features: dict[str, DesignMatrix]
    lift: Callable[[Array], HostArray]
    size: int
    space: subspace.SearchSpace | None = None
    #: Whether a point is as long as its perturbation.
    keeps_norm: bool = False


@dataclass(frozen=True)
class Reduction:
    """Three ways to give the named ``matrices`` coordinates outside ``held``.

    The names are "new", and maybe "fixed" and "protected". ``for_draws`` says that the
    random solver will search them.
    """

    matrices: dict[str, Any]
    held: subspace.Subspace
    intercept: bool
    units: Units | None
    backend: Backend
    for_draws: bool

    def cheapest(self, *, iterative: bool) -> Coordinates:
        """Return coordinates for many protected rows, without copying them if possible.

        An ``iterative`` solver needs no Gram matrix.
        """
        shapes = [matrix.shape for matrix in self.matrices.values()]
        n_rows, width = sum(n for n, _ in shapes), shapes[0][1]
        is_sparse = sparse.issparse(self.matrices["protected"])
        is_large = min(n_rows, width) > SMALL_SPARSE_SIDE
        if is_sparse and is_large and iterative and self.held.basis.size == 0:
            return self.columns()
        return self.whole_complement() if n_rows > width else self.span()

    def span(self) -> Coordinates:
        """Use the span of the rows, which are formed in it."""
        backend, stack = self.backend, stack_rows(*self.matrices.values())
        rows = self._scaled(stack)
        space, formed = subspace.find_search_space(rows, self.held, self.for_draws)
        features, start = {}, 0
        for name, matrix in self.matrices.items():
            stop = start + matrix.shape[0]
            features[name], start = DesignMatrix(formed[start:stop, :], backend), stop

        if (fixed := features.get("fixed")) is not None:
            features["fixed"] = self._without_rounding(fixed, rows.precision)

        def lift(point: Array) -> HostArray:
            return self._restore(backend.to_host(space.lift(point)))

        return Coordinates(features, lift, space.size, space, self.units is None)

    def whole_complement(self) -> Coordinates:
        """Use every direction that is not held, and leave the rows as they are."""
        backend, basis = self.backend, None
        size = width = self.held.basis.matrix.shape[0]
        if self.held.basis.size or self.units is not None:
            width = self.matrices["protected"].shape[1] + self.intercept
            free = backend.to_host(subspace.complement(self.held, width, backend)).T
            basis, size = backend.asarray(self._restore(free)), len(free)
        elif any(map(sparse.issparse, self.matrices.values())):
            basis = backend.asarray(np.eye(size))  # which asks for a Gram matrix
        design = partial(DesignMatrix.of, basis=basis, intercept=self.intercept)
        features = {name: design(m, backend) for name, m in self.matrices.items()}

        def lift(point: Array) -> HostArray:
            return backend.to_host(point if basis is None else point @ basis)

        return Coordinates(features, lift, size)

    def columns(self) -> Coordinates:
        """Use the columns that are not zero, so that sparse rows stay sparse."""
        backend = self.backend
        formed = {
            name: self._scaled(sparse.csr_array(matrix)).host()
            for name, matrix in self.matrices.items()
        }
        width = formed["protected"].shape[1]
        counts = sum(np.bincount(m.indices, minlength=width) for m in formed.values())
        used = np.flatnonzero(counts)
        features = {key: DesignMatrix(m[:, used], backend) for key, m in formed.items()}

        def lift(point: Array) -> HostArray:
            perturbation = np.zeros((point.shape[0], width))
            perturbation[:, used] = backend.to_host(point)
            return self._restore(perturbation)

        return Coordinates(features, lift, len(used))

    def _without_rounding(self, fixed: DesignMatrix, precision: float) -> DesignMatrix:
        """Clear what rounding left of rows in the held span, or a step would use it."""
        backend, xp = self.backend, self.backend.xp
        whole = self._scaled(self.matrices["fixed"]).host()
        noise = max(1e-9, 16 * precision) ** 2 * backend.asarray((whole**2).sum(axis=1))
        real = xp.sum(fixed.matrix**2, axis=1) > noise
        return DesignMatrix(xp.where(real[:, None], fixed.matrix, 0.0), backend)

    def _scaled(self, matrix: Any) -> ScaledRows:
        return ScaledRows(matrix, self.backend, self.intercept, units=self.units)

    def _restore(self, weights: HostArray) -> HostArray:
        return weights if self.units is None else self.units.restore(weights)

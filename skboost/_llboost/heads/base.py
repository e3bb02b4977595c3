"""A fitted model as old scores and features, and the way back to a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from sklearn.metrics import pairwise_distances_argmin

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.stored import Stored
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.data.samples import Sample, take_rows
from skboost._llboost.data.targets import encode
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.linear.blocks import HeadPair
from skboost._llboost.links.base import Link


@dataclass(frozen=True)
class HeadRows:
    """Some rows as the user gave them, as a scorer takes them, and as features.

    A ``matrix`` in a file is unchecked, and of any type, until it is read. Where only
    a ``subspace`` is known, the rows are those that stand for the real ones in it.
    Where they are too many to hold, the rows are a sample of the ``stored`` ones.
    """

    sample: Sample
    X: Any
    matrix: Any
    subspace: FeatureSubspace | None = None
    stored: Stored | None = None

    @property
    def all_features(self) -> Any:
        """The matrix of all the rows, of which ``matrix`` may be a sample."""
        return self.matrix if self.stored is None else self.stored.matrix

    def with_matrix(self, matrix: Any) -> Self:
        """Return other rows of which only the features are needed."""
        return type(self)(Sample(matrix), matrix, matrix)

    def places(self, rows: HostArray) -> HostArray:
        """Return where these of all the rows stood in the user's input."""
        positions = (self.stored or self.sample).positions
        return rows if positions is None else positions[rows]

    def where(self, mask: HostArray) -> Self:
        """Return the rows that ``mask`` marks."""
        if mask.all():
            return self
        rows = mask.nonzero()[0]
        X, matrix = take_rows(self.X, rows), self.matrix[rows]
        return replace(self, sample=self.sample.where(mask), X=X, matrix=matrix)


@dataclass(frozen=True)
class Held:
    """How many protected directions the features avoid, and whether that is all."""

    size: int
    exact: bool


class Head(ABC):
    """The scores ``old(x) + perturbation @ [features(x), 1]`` of a user's model.

    Attributes
    ----------
    model : estimator
        The model as the user gave it, which is never changed.
    protected, new : HeadRows
    weights : ndarray of shape (n_outputs, n_features + has_intercept)
        The weights that a perturbation is added to.
    has_intercept : bool
    classes : ndarray or None
        None for a regressor.
    multilabel : bool
        Whether a row may have several of the classes.
    precision, terms : float
        The relative rounding of the model's sums, and the size of their terms.
    scale : float
        What ``gamma="scale"`` stands for.
    held : Held or None
        None unless the head has chosen its features to suit the protected rows. Then
        no direction needs holding, and no column has units.
    """

    model: Any
    protected: HeadRows
    new: HeadRows
    weights: HostArray
    has_intercept: bool
    classes: HostArray | None
    precision: float
    terms: float
    scale: float
    held: Held | None = None
    multilabel = False

    def encode(self, y: HostArray) -> HostArray:
        """Return each target's index among the classes, or else a column an output."""
        return encode(y, None if self.multilabel else self.classes, len(self.weights))

    def nearest_protected(self, rows: HeadRows) -> HostArray:
        """Return the index of the protected row that is nearest to each of these."""
        if self.protected.stored is not None:
            return self.protected.stored.nearest(rows.matrix)
        return pairwise_distances_argmin(rows.matrix, self.protected.matrix)

    @abstractmethod
    def scores(
        self, rows: HeadRows, perturbation: HostArray | None = None
    ) -> HostArray:
        """Return the old or the perturbed scores, of shape (n_outputs, n_rows)."""

    @abstractmethod
    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        """Return the model's link, given new rows with encoded targets."""

    @abstractmethod
    def class_weights(self, y: HostArray, weights: HostArray) -> HostArray | None:
        """Return the factor that the model's own weighting gives each new row."""

    @abstractmethod
    def scored(self, perturbation: HostArray | None) -> Any:
        """Return a model that takes ``HeadRows.X``. It may share state with the old."""

    @abstractmethod
    def boosted(self, perturbation: HostArray | None) -> Any:
        """Return the model that the user gets; None gives a copy of their own."""

    @abstractmethod
    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        """Run the old or a boosted model on the user's rows, a block at a time."""

    def paired_with(self, model: Any) -> HeadPair | None:
        """Return the old and a boosted model, if they take the stored features."""
        return None

    @abstractmethod
    def identity(self) -> Any:
        """Return a model that predicts from scores as this one does, or None."""

    @abstractmethod
    def attributes(self, perturbation: HostArray) -> dict[str, Any]:
        """Return the fitted attributes that are particular to this kind of head."""

"""A fitted model as old scores and rows, and the way back to a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

from sklearn.metrics import pairwise_distances_argmin

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.data.samples import Sample, take_rows
from skboost._llboost.data.settings import Settings
from skboost._llboost.data.targets import encode
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.objectives import Objective
from skboost._llboost.heads.responses import Response
from skboost._llboost.links.base import Link
from skboost._llboost.subspace.sources import summarise

# A change of the scores, in the head's own form. It allows 0.5 * step and step + step.
Step: TypeAlias = Any


@dataclass(frozen=True)
class HeadRows:
    """Some rows as the user gave them, as a scorer takes them, and as features."""

    sample: Sample
    X: Any
    matrix: Any

    def where(self, mask: HostArray) -> Self:
        """Return the rows that ``mask`` marks."""
        if mask.all():
            return self
        rows = mask.nonzero()[0]
        X, matrix = take_rows(self.X, rows), self.matrix[rows]
        return replace(self, sample=self.sample.where(mask), X=X, matrix=matrix)


class ProtectedRows(HeadRows):
    """The protected rows, all at hand. In subclasses ``matrix`` stands for others."""

    #: Whether the real rows can be read, and so counted, named and constrained.
    has_rows: ClassVar[bool] = True

    @property
    def n_rows(self) -> int:
        """The number of rows that a solver may have to keep promises to."""
        return self.matrix.shape[0]

    @property
    def is_sample(self) -> bool:
        """Whether there are more of those than ``matrix`` has."""
        return self.n_rows > self.matrix.shape[0]

    def places(self, rows: HostArray) -> HostArray:
        """Return where these of all the rows stood in the user's input."""
        return self.sample.places(rows)

    def fetch(self, rows: HostArray) -> Any:
        """Return the features of these of all the rows."""
        return self.matrix[rows]

    def nearest(self, matrix: Any) -> HostArray:
        """Return the index of the row that is nearest to each of these."""
        return pairwise_distances_argmin(matrix, self.matrix)

    def subspace(self, backend: Backend, *, weighted: bool) -> FeatureSubspace:
        """Summarise all the rows."""
        weights = self.sample.weights if weighted else None
        return FeatureSubspace(summarise(self.matrix, weights, backend))

    def stand_ins(self, link: Link, backend: Backend) -> tuple[Any, HostArray]:
        """Return weighted rows whose drift costs what that of all the rows does."""
        return self.matrix, self.sample.row_weights

    def screen(
        self, step: Step, promises: Sequence[Constraint], backend: Backend
    ) -> Findings:
        """Guess which rows that the solver has not seen a step would break."""
        return Findings(0.0, 0, {})

    def compare(
        self,
        head: "Head",
        model: Any,
        step: Step | None,
        link: Link,
        promises: Sequence[Constraint],
        backend: Backend,
    ) -> Findings:
        """Check the promises to all the rows on ``model``, which has that step."""
        return head.compare(model, self.sample.X, link, promises)


class Head(ABC):
    """The scores ``old(x) + step(x)`` of a user's model.

    Attributes
    ----------
    model : estimator
        The model as the user gave it, which is never changed.
    objective : Objective
    protected : ProtectedRows
    new : HeadRows
    n_outputs : int
        The number of scores a row.
    classes : ndarray or None
        None for a regressor.
    multilabel : bool
        Whether a row may have several of the classes.
    response : Response or None
        From a regressor's scores to its predictions, unless they are equal.
    precision, terms : float
        The relative rounding of the model's sums, and the size of their terms.
    scale : float
        What ``gamma="scale"`` stands for.
    """

    #: Whether rows reach the model as they are, with gaps and categories.
    takes_raw_rows: ClassVar[bool] = False
    #: Whether outputs can be kept however many the protected rows are.
    always_has_room: ClassVar[bool] = False
    #: The options that it does not serve, each with its error's text.
    refuses: ClassVar[dict[str, str]] = {}
    #: What a user can do where it has no room for a fix.
    more_room: ClassVar[tuple[str, ...]] = ()

    model: Any
    objective: Objective
    protected: ProtectedRows
    new: HeadRows
    n_outputs: int
    classes: HostArray | None
    precision: float
    terms: float
    scale: float
    multilabel = False
    response: Response | None = None

    @classmethod
    @abstractmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        """Read a fitted model. ``protected`` is a Sample, or a FeatureSubspace."""

    def encode(self, y: HostArray) -> HostArray:
        """Return each target's index among the classes, or else a column an output."""
        return encode(y, None if self.multilabel else self.classes, self.n_outputs)

    def points(self, rows: HeadRows) -> Any:
        """Return a matrix of numbers that tells these rows apart from others."""
        return rows.matrix

    def nearest_protected(self, rows: HeadRows) -> HostArray:
        """Return the index of the protected row that is nearest to each of these."""
        return self.protected.nearest(rows.matrix)

    def compare(
        self, model: Any, X: Any, link: Link, promises: Sequence[Constraint]
    ) -> Findings:
        """Run the user's model and a patched one on the user's rows."""
        before, after = (self.outputs(each, X) for each in (self.model, model))
        return check_outputs(zip(before, after, strict=True), link, promises)

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        """Return the scores that a model's file can also give, if it has two sets."""
        return None

    def predictions(self, scores: HostArray) -> HostArray:
        """Return what ``outputs`` gives for rows that have these scores."""
        return scores if self.response is None else self.response.predict(scores)

    @abstractmethod
    def read(self, sample: Sample) -> HeadRows:
        """Return more of the user's rows in the form that ``scores`` takes."""

    @abstractmethod
    def scores(self, rows: HeadRows, step: Step | None = None) -> HostArray:
        """Return the old or the patched scores, of shape (n_outputs, n_rows)."""

    @abstractmethod
    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        """Return the model's link, given new rows with encoded targets."""

    @abstractmethod
    def scored(self, step: Step | None) -> Any:
        """Return a model that takes ``HeadRows.X``. It may share state with the old."""

    @abstractmethod
    def patched(self, step: Step | None) -> Any:
        """Return the model that the user gets; None gives a copy of their own."""

    @abstractmethod
    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        """Run the old or a patched model on the user's rows, a block at a time."""

    @abstractmethod
    def identity(self) -> Any:
        """Return a model that predicts from scores as this one does, or None."""

    @abstractmethod
    def attributes(self, step: Step | None) -> dict[str, Any]:
        """Return ``perturbation_``, and what else is particular to this head."""


class WeightsHead(Head):
    """A head whose step is a matrix: ``step(x) = step @ [features(x), 1]``.

    It is added to ``weights``, of shape (n_outputs, n_features + has_intercept).
    """

    weights: HostArray
    has_intercept: bool
    #: None, unless the features were chosen to suit the protected rows, so that no
    #: direction needs holding and no column has units. Then, whether no step can move
    #: those rows at all.
    keeps_outputs: bool | None = None

    def between_protected(self, n_rows: int) -> HostArray | None:
        """Return features of rows between protected ones, unless those mix linearly."""
        return None

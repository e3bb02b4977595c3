"""The interface of a head, and the rows and settings that it is made from.

A *head* presents a fitted model as ``old(x) + step(x)``. It gives solvers the old
scores and the rows as numbers, and turns a step back into a model. ``linear``,
``kernel`` and ``trees`` each have one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.extmath import row_norms

from skboost._llboost.core import constraints
from skboost._llboost.core.links import Link, Response
from skboost._llboost.core.objectives import Objective
from skboost._utils.backend import Backend, HostArray
from skboost._utils.containers import count_rows, every_nth, take_rows

# A change of the scores, in the head's own form. It allows 0.5 * step and step + step.
Step: TypeAlias = Any

OUTER_PIPELINE = (
    "A Pipeline around LLBoost transforms X, but never protect or holdout. Make the "
    "Pipeline the head, as in LLBoostClassifier(FrozenEstimator(pipeline), "
    "protect=rows), or transform those rows yourself, and wrap the outer steps in "
    "FrozenEstimator."
)
# Rows are on another scale if their entries' root mean square differs by this factor.
SCALE_FACTOR = 20
MIN_COMPARED, MAX_COMPARED = 10, 500  # that are compared


@dataclass(frozen=True)
class Sample:
    """Rows in the form that the model takes. All but ``X`` are arrays, or None.

    ``must_fix`` rows have to come out right, and are no evidence. ``stay_right`` rows
    have to as well, and are. ``positions`` are the rows' places in the user's input.
    """

    X: Any
    y: Any = None
    weights: HostArray | None = None
    groups: HostArray | None = None
    must_fix: HostArray | None = None
    stay_right: HostArray | None = None
    positions: HostArray | None = None

    def __len__(self) -> int:
        return count_rows(self.X)

    @property
    def row_weights(self) -> HostArray:
        """The weights, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def marks(self, name: str) -> HostArray:
        """Return the mask of that name, which is all false if there is none."""
        mask = getattr(self, name)
        return np.zeros(len(self), dtype=bool) if mask is None else mask

    def where(self, mask: HostArray) -> Self:
        """Return the rows that ``mask`` marks."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        parts = {f.name: getattr(self, f.name) for f in fields(self)}
        taken = {k: v if v is None else take_rows(v, rows) for k, v in parts.items()}
        return replace(type(self)(**taken), positions=self.places(rows))

    def places(self, rows: HostArray) -> HostArray:
        """Return where these rows stood in the user's input."""
        return rows if self.positions is None else self.positions[rows]

    def present(self) -> Self:
        """Drop the rows of weight 0, which are as good as absent."""
        return self.where((self.row_weights > 0) | self.marks("must_fix"))


def encode(y: HostArray, classes: HostArray | None, n_outputs: int) -> HostArray:
    """Return each label's index among ``classes``, or else a column an output."""
    if classes is None:
        if y[0].size != n_outputs:
            raise ValueError(
                f"The new rows' targets have {y[0].size} column(s), but the head has "
                f"{n_outputs} output(s). Give one column for each."
            )
        return y.reshape(len(y), -1)
    if y.ndim > 1:
        raise ValueError(
            f"y has {y.shape[1]} columns, but the head gives a row one class. Give one "
            "label a row."
        )
    index = {label: i for i, label in enumerate(classes.tolist())}
    if unknown := set(y.tolist()) - set(index):
        remedy = "Set new_classes='add' to add them, or drop those rows."
        if isinstance(next(iter(unknown)), str) != isinstance(next(iter(index)), str):
            remedy = "Convert y to the head's labels."
        raise ValueError(
            f"The labels {sorted(unknown)} are unknown to the head, whose classes are "
            f"{classes.tolist()}. {remedy}"
        )
    return np.array([index[label] for label in y.tolist()])


@dataclass(frozen=True)
class Settings:
    """An estimator's parameters, the seed drawn from them, and the GPU of its input.

    A regressor's ``preserve`` is "outputs". ``max_drift=0`` becomes that too, and only
    ``zero_drift`` recalls it. ``in_passes`` lets many protected rows stay unread.
    """

    gamma: float | str
    rank: float | None
    n_candidates: int
    scoring: Any
    device: str
    verbose: int
    seed: int
    data_gpu: int | None
    in_passes: bool
    uses_protect: bool
    preserve: str = "outputs"
    max_drift: float | None = None
    zero_drift: bool = False
    margin: float | str = "auto"
    new_classes: str = "error"
    kernel: Any = None
    length_scale: float | str = "auto"
    max_trees: int = 300
    max_change_rate: float | None = None
    rules: Any = None
    ignore_columns: Any = None
    teacher: Any = None
    #: Whether the caller holds the patch to a change rate, once it is found.
    is_limited_later: bool = False

    @property
    def holds_directions(self) -> bool:
        """Whether the step has to avoid the protected rows' span, or a part of it."""
        free = self.preserve == "labels" or self.max_drift is not None
        return self.rank is not None or not free

    def margin_or(self, default: float) -> float:
        """Return the margin that the user gave, or else ``default``."""
        return default if isinstance(self.margin, str) else float(self.margin)


@dataclass(frozen=True)
class HeadRows:
    """Some rows as the user gave them, as a scorer takes them, and as features."""

    sample: Sample
    X: Any
    matrix: Any

    def take(self, rows: HostArray) -> "HeadRows":
        """Return the rows at these positions, which must be in order."""
        if len(rows) == len(self.sample):
            return self
        sample = self.sample.where(np.isin(np.arange(len(self.sample)), rows))
        return HeadRows(sample, take_rows(self.X, rows), self.matrix[rows])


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

    def nearest(self, matrix: Any) -> HostArray:
        """Return the index of the row that is nearest to each of these."""
        return pairwise_distances_argmin(matrix, self.matrix)

    def compare(
        self,
        head: "Head",
        model: Any,
        step: Step | None,
        link: Link,
        promises: Sequence[constraints.Constraint],
        backend: Backend,
    ) -> constraints.Findings:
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

    #: Whether rows reach the model as they are, with missing values and categories.
    takes_raw_rows: ClassVar[bool] = False
    #: Whether outputs can be kept however many the protected rows are.
    always_has_room: ClassVar[bool] = False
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
        self, model: Any, X: Any, link: Link, promises: Sequence[constraints.Constraint]
    ) -> constraints.Findings:
        """Run the user's model and a patched one on the user's rows."""
        before, after = (self.outputs(each, X) for each in (self.model, model))
        return constraints.check_outputs(
            zip(before, after, strict=True), link, promises
        )

    def original_scores(self, rows: HeadRows) -> HostArray:
        """Return the user's model's scores. ``scores`` include any rules in force."""
        return self.scores(rows)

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
        """Return the model that the user gets; None gives one without a step."""

    @abstractmethod
    def outputs(self, model: Any, X: Any) -> Iterator[constraints.Outputs]:
        """Run the old or a patched model on the user's rows, a block at a time."""

    @abstractmethod
    def identity(self) -> Any:
        """Return a model that predicts from scores as this one does, or None."""

    @abstractmethod
    def attributes(self, step: Step | None) -> dict[str, Any]:
        """Return ``perturbation_``, and what else is particular to this head."""


def check_same_scale(old: HeadRows, new: HeadRows, name: str) -> None:
    """Raise if the new rows' entries have a scaler's size, and the others' do not."""
    if min(len(new.sample), len(old.sample)) < MIN_COMPARED:
        return
    # Only all of a summary's rows together stand for the real ones.
    most = MAX_COMPARED if getattr(old, "has_rows", True) else len(old.sample)
    old_size, new_size = _entry_size(old, most), _entry_size(new, MAX_COMPARED)
    near_one = 1 / 100 < new_size < SCALE_FACTOR
    if (
        near_one
        and old_size
        and not 1 / SCALE_FACTOR < old_size / new_size < SCALE_FACTOR
    ):
        raise ValueError(
            f"{name} is on another scale than X: its entries are about {old_size:.2g} "
            f"in size, and those of X {new_size:.2g}. If it has missed a transformer, "
            f"the guarantee would be for other rows than yours. {OUTER_PIPELINE} If "
            "the scales really differ that much, call fit(X_old, y_old, X_val=..., "
            "y_val=...) in place of protect."
        )


def _entry_size(rows: HeadRows, most: int) -> float:
    some = every_nth(rows.matrix.shape[0], most)
    squares = row_norms(rows.matrix[some].astype(np.float64), squared=True)
    mean = np.average(squares, weights=rows.sample.row_weights[some] + 1e-300)
    return float(np.sqrt(mean / rows.matrix.shape[1]))

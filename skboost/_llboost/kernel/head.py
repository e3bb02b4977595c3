"""The head whose features come from a kernel, and the choice of the length scale.

The model's scores stay as they are. The features are orthonormal functions, so the
solvers of ``linear`` search them as they would a last layer's inputs.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from skboost._llboost.core.head import Head, HeadRows, Sample, Settings
from skboost._llboost.core.job import Job
from skboost._llboost.core.loop import find_patch
from skboost._llboost.kernel.features import (
    Correction,
    Standardiser,
    distances,
    free_basis,
    held_basis,
    kernel_matrix,
    most_exposed,
)
from skboost._llboost.linear.convex.solver import ConvexSolver
from skboost._llboost.linear.problem import ProtectedFeatures, WeightsHead
from skboost._llboost.models.scores import ScoredHead
from skboost._utils.backend import HostArray, cpu_backend
from skboost._utils.blocks import block_slices
from skboost._utils.containers import evenly_spaced
from skboost._utils.groups import group_rows

# Holding protected outputs takes the square of their number in memory.
MAX_HELD_ROWS = 20_000
# The most new rows, and without held outputs protected rows, that get a kernel.
MAX_NEW_POINTS, MAX_PROTECTED_POINTS = 2000, 600
# Held outputs are exact to this share of their scale.
TOLERANCE = 1e-7

# Multiples of the median distance. The first wins where the rows cannot tell.
MULTIPLES = 1.0, 0.3, 3.0
# A wide, smooth kernel is all but fixed by the protected rows. It is narrowed by these
# factors until a row that has to be fixed has this share of its own variance left.
NARROWER, ROOM = (1.0, 0.3, 0.1), 1e-4
# Only so many protected rows take part in the choice, most of them near the new ones.
MAX_PROTECTED_ROWS = 1500


@dataclass(frozen=True)
class Points:
    """Both sets of rows as standardised points, which no length scale changes."""

    protected: Sample
    new: Sample
    standardiser: Standardiser
    old_points: HostArray
    new_points: HostArray

    @classmethod
    def of(
        cls, model: ScoredHead, protected: Sample, new: Sample, settings: Settings
    ) -> Self:
        """Standardise what the model's last step takes, unless there is too much."""
        if settings.holds_directions:
            remedy = "Give max_drift, or preserve='labels', with rank=None."
            if len(protected) > MAX_HELD_ROWS:
                raise ValueError(
                    f"A kernel holds the outputs of at most {MAX_HELD_ROWS:,} "
                    f"protected rows, and there are {len(protected):,}. {remedy}"
                )
            n_bytes = 10 * len(protected) ** 2
        else:
            remedy = "Protect fewer rows."
            n_points = min(len(new), MAX_NEW_POINTS) + MAX_PROTECTED_POINTS
            n_bytes = 8 * len(protected) * n_points
        inputs = [model.unwrapped.transform(sample.X) for sample in (protected, new)]
        width = np.prod(getattr(inputs[0], "shape", (0, 1))[1:], dtype=int)
        n_bytes += 32 * int(width) * (len(protected) + len(new))
        cpu_backend(0).require_memory("A kernel on these rows", n_bytes, remedy)
        standardiser = Standardiser.fit(model.objective.layout, *inputs)
        return cls(protected, new, standardiser, *map(standardiser, inputs))

    def median_distance(self) -> float:
        """Return the typical distance between two rows that differ."""
        old, new = _distinct(self.old_points, 300), _distinct(self.new_points, 300)
        points = np.vstack([old, new])
        apart = distances(points, points)
        return float(np.median(apart[apart > 0])) if apart.any() else 1.0

    def near_the_new(self, most: int) -> Self:
        """Keep so many protected rows: all the nearest, and ever fewer beyond."""
        if (n_rows := len(self.old_points)) <= most:
            return self
        new = _distinct(self.new_points, 300)
        blocks = block_slices(n_rows, len(new))
        apart = np.hstack([distances(self.old_points[b], new).min(1) for b in blocks])
        ranks = np.arange(most) + (n_rows - most) * np.linspace(0, 1, most) ** 4
        mask = np.zeros(n_rows, dtype=bool)
        mask[np.argsort(apart, kind="stable")[ranks.astype(int)]] = True
        protected = self.protected.where(mask)
        return replace(self, protected=protected, old_points=self.old_points[mask])


class KernelHead(ScoredHead, WeightsHead):
    """The features are an orthonormal basis of the corrections worth searching."""

    more_room = ("give a smaller length_scale, or kernel='laplacian' if it is another",)

    @classmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        """Return the head at the given length scale, or at the best of a few."""
        model = cls(model, protected.X, new.X)
        model.ignore(settings.ignore_columns, new.X)
        points = Points.of(model, protected, new, settings)
        if not isinstance(settings.length_scale, str):
            return model._at(points, float(settings.length_scale), settings)
        tried = (points.median_distance() * np.array(MULTIPLES)).tolist()
        best = tried[0]
        if (fair := ~new.marks("must_fix")).any():
            evidence = replace(new.where(fair), must_fix=None, stay_right=None)
            few = replace(points, new=evidence, new_points=points.new_points[fair])
            few = few.near_the_new(MAX_PROTECTED_ROWS)
            trial = trial_settings(settings)
            heads = (model._at(few, scale, trial) for scale in tried)
            best = tried[np.argmax([held_out_gain(h, trial) for h in heads])]
        for share in NARROWER:
            if (head := model._at(points, share * best, settings))._can_fix(~fair):
                break
        return head

    def _at(self, points: Points, length_scale: float, settings: Settings) -> Self:
        """Return a head of the same model, for these rows and this length scale."""
        head = copy.copy(self)
        head._find_features(points, length_scale, settings)
        return head

    def _find_features(
        self, points: Points, length_scale: float, settings: Settings
    ) -> None:
        """Build the basis, and set the attributes that depend on it."""
        self._points, self._kernel = points, settings.kernel
        self.length_scale, scores = length_scale, self.old_scores(points.new.X).T
        if not np.isfinite(scores).all():
            raise ValueError("The model's scores for the new rows are not all finite.")

        kernel = partial(kernel_matrix, settings.kernel, length_scale)
        needed = points.new.marks("must_fix") | points.new.marks("stay_right")
        centres = _distinct(points.new_points, MAX_NEW_POINTS)
        if len(centres) == MAX_NEW_POINTS:
            more = _distinct(points.new_points[needed], MAX_NEW_POINTS)
            centres = np.vstack([centres, more])
        if settings.holds_directions:
            held = _distinct(points.old_points)
            self._basis = held_basis(kernel, held, centres, settings.rank)
        else:
            near = _distinct(points.near_the_new(5 * MAX_PROTECTED_POINTS).old_points)
            few = _distinct(centres, 100)
            exposed = most_exposed(kernel, near, few, MAX_PROTECTED_POINTS)
            self._basis = free_basis(kernel, np.vstack([centres, exposed]))
        self.keeps_outputs = self._basis.exact

        # One column of zeros stands in where nothing is left.
        size, n_old = max(1, self._basis.mixing.shape[1]), len(points.old_points)
        features = np.zeros((len(scores), size))
        features[:, : self._basis.mixing.shape[1]] = self._basis(points.new_points)
        protected = np.broadcast_to(np.zeros(size), (n_old, size))
        if self._basis.exact:  # what a copy of a protected row has left is rounding
            rounding = 1e-12 * kernel(centres[:1], centres[:1]).item()
            features[np.vecdot(features, features) < rounding] = 0
        elif features.any():
            protected = self._basis(points.old_points)
        self.new = HeadRows(points.new, points.new.X, features)
        old = points.protected
        self.protected = ProtectedFeatures(old, old.X, protected)

        self.weights, self.has_intercept = np.zeros((scores.shape[1], size)), False
        self.scale = float(scores.std()) or 1.0
        outputs = next(self.outputs(self.model, points.new.X)).scores
        self._negligible = TOLERANCE / 10 * (float(np.abs(scores).max()) or 1.0)
        # So that the rounding that is allowed for comes to the tolerance.
        self.precision = max(TOLERANCE / 1024, self.precision)
        self.terms = float(np.abs(outputs).max())

    def _can_fix(self, marks: HostArray) -> bool:
        """Tell whether the protected rows leave these new ones room, copies aside."""
        features, points = self.new.matrix[marks], self._points
        tight = points.new_points[marks][np.vecdot(features, features) < ROOM]
        apart = distances(tight, points.old_points).min(axis=1)
        return not (apart > 0.01 * self.length_scale).any()

    def between_protected(self, n_rows: int) -> HostArray:
        points = self._points.old_points
        ends = np.random.default_rng(0).integers(len(points), size=(2, n_rows))
        return self._basis(points[ends].mean(axis=0))

    def points(self, rows: HeadRows) -> HostArray:
        return self._points.standardiser(self.unwrapped.transform(rows.X))

    def nearest_protected(self, rows: HeadRows) -> HostArray:
        return distances(self.points(rows), self._points.old_points).argmin(axis=1)

    def read(self, sample: Sample) -> HeadRows:
        rows = HeadRows(sample, sample.X, None)
        return replace(rows, matrix=self._basis(self.points(rows)))

    def scores(self, rows: HeadRows, step: HostArray | None = None) -> HostArray:
        scores = self.old_scores(rows.X)
        return scores if step is None else scores + step @ rows.matrix.T

    def scored(self, step: HostArray | None) -> Any:
        return self.corrected(self._correction(step))

    def patched(self, step: HostArray | None) -> Any:
        return self.corrected(self._correction(step), own=True)

    def attributes(self, step: HostArray | None) -> dict[str, Any]:
        return {
            "perturbation_": np.zeros_like(self.weights) if step is None else step,
            "length_scale_": self.length_scale,
            "rank_": self._basis.n_held,
        }

    def _correction(self, step: HostArray | None) -> Correction | None:
        """Turn a step, of shape (n_outputs, n_functions), into a sum of kernels."""
        if step is None:
            return None
        return Correction(
            self._points.standardiser,
            self._kernel,
            self.length_scale,
            self._basis.points,
            self._basis.mixing @ step.T,
            self._negligible,
        )


def _distinct(points: HostArray, most: int | None = None) -> HostArray:
    """Return the distinct points, or some of them, whatever order they came in."""
    if not len(points):
        return points
    rows = np.unique(group_rows(points), return_index=True)[1]
    return points[rows[evenly_spaced(len(rows), most or len(rows))]]


def trial_settings(settings: Settings) -> Settings:
    """Hold outputs, which shows what the protected rows allow, as folds would not."""
    search = replace(settings, gamma="auto", scoring=None, verbose=0)
    return replace(search, rank=None, preserve="outputs", max_drift=None)


def held_out_gain(head: Head, settings: Settings) -> float:
    """Return what the best step takes off the held-out loss of the new rows."""
    with ConvexSolver.backend(head, settings) as backend:
        patch = find_patch(ConvexSolver(Job.of(head, settings, backend)))
    if patch.status == "rounding":
        return -math.inf
    return 0.0 if patch.evidence is None else patch.evidence.gain

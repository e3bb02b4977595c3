"""The head of a model that ends in an affine map: a linear model or a network.

The features are that map's inputs, and a step is added to its weights. For
``new_classes="add"``, the map first gets an output for each new class.
"""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils import assert_all_finite

from skboost._llboost.core import objectives
from skboost._llboost.core.constraints import Outputs
from skboost._llboost.core.head import (
    OUTER_PIPELINE,
    HeadRows,
    Sample,
    Settings,
    check_same_scale,
)
from skboost._llboost.core.links import Link
from skboost._llboost.core.refusals import refuse
from skboost._llboost.linear.adapters import LinearAdapter, adapter_for, as_matrix
from skboost._llboost.linear.affine import AffineHead, outputs_of, spread_rows
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.problem import ProtectedFeatures, WeightsHead
from skboost._llboost.linear.protected import HeadPair, StoredRows, SummarisedRows
from skboost._llboost.models.libraries import read_objective
from skboost._llboost.models.linear_models import LinearClassifier, logistic_link
from skboost._llboost.models.wrappers import is_network, unwrap
from skboost._utils import blocks
from skboost._utils.backend import HostArray
from skboost._utils.containers import column_names, precision_of

# How far a new class starts below the mean of the old scores, in logits.
HANDICAP = 2.0


class LinearHead(WeightsHead):
    """The features are the inputs of the model's own last affine map."""

    more_room = (
        "give trees=True, which fixes each row by a rule of its own (to boost_model, "
        "unfreeze instead)",
    )

    @classmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        return cls(model, protected, new, settings)

    def __init__(
        self,
        model: Any,
        protected: Sample | FeatureSubspace,
        new: Sample,
        settings: Settings,
    ) -> None:
        self.model, self._unwrapped = model, unwrap(model, targets=False)
        X = self._unwrapped.transform(new.X)
        self.objective = read_objective(unwrap(model).last)
        self.objective.check(is_classifier(model))
        self._adapter = adapter_for(self._unwrapped, X)
        self.response = self._adapter.response
        self.new = HeadRows(new, *self._features(X, whole=True))
        if isinstance(protected, FeatureSubspace):
            if self.response is not None:
                refuse("summary", "link")
            check_names(self._adapter.head, protected, "protect")
            rows: ProtectedFeatures = SummarisedRows.of(protected)
        else:
            X = self._unwrapped.transform(protected.X)
            rows = ProtectedFeatures(protected, *self._features(X, whole=False))
        in_passes = settings.in_passes and rows.has_rows
        some = self._sample(rows.matrix) if in_passes else None
        head, matrix = self._adapter.head, rows.matrix
        if some is not None:
            matrix = as_matrix(blocks.fetch_rows(matrix, some))
        self._affine = affine = AffineHead(head, matrix, self.new.matrix)
        self.n_outputs, self.has_intercept = len(affine.coef), affine.has_intercept
        if some is not None:
            rows = self._stored(rows, some, matrix, settings)
        self.protected = rows
        self.classes = head.classes_ if is_classifier(head) else None
        self.precision = max(precision_of(a.dtype) for a in (affine.coef, matrix))
        self.terms, self.multilabel = affine.terms, affine.multilabel
        width = matrix.shape[1] + self.has_intercept
        self.scale = float(np.linalg.norm(self.weights)) / width**0.5
        if self.response is not None:  # rounding grows with the predictions
            predictions = self.response.predict(self.scores(self.protected))
            self.terms *= max(1.0, float(predictions.max()))
        if settings.uses_protect:
            check_same_scale(self.protected, self.new, "protect")

    @property
    def weights(self) -> HostArray:  # type: ignore[override]
        """A copy in float64, which is too large to keep for a large head."""
        return self._affine.weights

    def read(self, sample: Sample) -> HeadRows:
        X = self._unwrapped.transform(sample.X)
        return HeadRows(sample, *self._features(X, whole=True))

    def scores(self, rows: HeadRows, step: HostArray | None = None) -> HostArray:
        head = self._perturbed(step)
        scores = np.empty((self.n_outputs, rows.matrix.shape[0]))
        for block in blocks.row_blocks(rows.matrix, len(scores)):
            part = rows.matrix[block]
            if blocks.is_mapped(rows.matrix):
                assert_all_finite(part, input_name="X")
            scores[:, block] = outputs_of(head, part).T
        return scores

    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        if self.classes is None:
            return objectives.regressor_link(self.objective, scores, y, weights)
        temperature = 1.0 if self._affine.gives_logits else None
        return objectives.classifier_link(
            scores, y, weights, temperature, self._adapter.threshold
        )

    def scored(self, step: HostArray | None) -> Any:
        return self._adapter.scored(self._perturbed(step))

    def patched(self, step: HostArray | None) -> Any:
        head = copy.deepcopy(self._perturbed(step))
        return self._unwrapped.around(self._adapter.with_head(head))

    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        X = (unwrapped := unwrap(model, targets=False)).transform(X)
        return adapter_for(unwrapped, X).outputs(X)

    def identity(self) -> Any:
        plain = self._adapter.plain and not self._affine.multilabel
        return self._affine.identity() if plain else None

    def attributes(self, step: HostArray | None) -> dict[str, Any]:
        step = np.zeros_like(self.weights) if step is None else step
        coef, intercept = self._affine.perturbed_weights(step)
        return {"perturbation_": step, "coef_": coef, "intercept_": intercept}

    def _perturbed(self, step: HostArray | None) -> Any:
        affine = self._affine
        return affine.estimator if step is None else affine.perturbed(step)

    def _features(self, X: Any, *, whole: bool) -> tuple[Any, Any]:
        """Return the last layer's inputs as a scorer takes them, and as a matrix.

        Rows in a file or on a device are read only if they are wanted ``whole``.
        """
        X = self._adapter.hidden(X)
        check_names(self._adapter.head, X, "X" if whole else "The protected rows")
        if blocks.is_mapped(X) and not whole:
            as_matrix(spread_rows(X), whole=True)  # the head is probed on these
        return X, as_matrix(X, whole=whole)

    def _sample(self, matrix: Any) -> HostArray | None:
        """Pick some of the protected rows, if they are too many to hold."""
        classes = getattr(self._adapter.head, "classes_", None)
        n_outputs = np.size(self.new.sample.y[0]) if classes is None else len(classes)
        return blocks.rows_to_sample(matrix, n_outputs)

    def _stored(
        self, rows: HeadRows, some: HostArray, matrix: Any, settings: Settings
    ) -> StoredRows:
        """Leave the rows where they are, but for ``matrix``, which has ``some``."""
        whole, device = rows.sample, (settings.device, settings.verbose)
        along = whole.X, whole.weights, whole.positions
        stored = blocks.RowSource(rows.matrix, self.n_outputs, *along, *device)
        weights = None if whole.weights is None else whole.weights[some]
        sample = Sample(matrix, None, weights)
        return StoredRows(sample, matrix, matrix, stored, self.weights, self._pair)

    def _pair(self, model: Any, step: HostArray | None) -> HeadPair | None:
        """Pair a patched model with the old, if both take the stored features."""
        if self._unwrapped.steps or is_network(self._adapter.estimator):
            return None
        patched, affine = unwrap(model, targets=False), self._affine
        heads = self._adapter, adapter_for(patched, self.protected.matrix)
        if type(self._adapter) is not LinearAdapter:
            return HeadPair(heads, None)
        old = new = affine.coef, affine.intercept
        if step is not None:
            coef, intercept = affine.perturbed_weights(step)
            new = np.atleast_2d(coef), np.resize(intercept, self.n_outputs)
        return HeadPair(heads, [old, new])


def names_of(X: Any) -> tuple[str, ...] | None:
    """Return the names of the columns of a table or of a summary, if it has any."""
    return X.feature_names if isinstance(X, FeatureSubspace) else column_names(X)


def check_names(head: Any, X: Any, what: str) -> None:
    """Raise if both the head and the rows name their columns, and differently."""
    names, expected = names_of(X), getattr(head, "feature_names_in_", None)
    if names is not None and expected is not None and names != tuple(expected):
        raise ValueError(
            f"{what} and the head have other column names, or another order. Select "
            f"the head's columns in the same order. {OUTER_PIPELINE}"
        )


def with_classes(model: Any, new: Sample, protected: Sample | FeatureSubspace) -> Any:
    """Return ``model`` with an output for each label that it lacks; None if none.

    A new score starts below the mean of the old ones, so it cannot be the highest.
    """
    unwrapped = unwrap(model)
    last = unwrapped.last
    if new.y.ndim > 1:
        raise ValueError("new_classes='add' cannot add a label to a multilabel head.")
    old = np.asarray(last.classes_)
    added = np.array(sorted(set(new.y.tolist()) - set(old.tolist())))
    if not len(added):
        return None
    X = unwrapped.transform(new.X)
    if type(adapter_for(unwrapped, X)) is not LinearAdapter:
        name = type(unwrapped.thresholded or last).__name__
        raise ValueError(
            f"new_classes='add' cannot grow a {name}. Give its last "
            "weights to make_head, or a torch model to skboost.nn.boost_model."
        )
    if isinstance(added.tolist()[0], str) != isinstance(old.tolist()[0], str):
        raise ValueError(
            f"The labels {added.tolist()} are of another type than the head's classes, "
            f"{old.tolist()}. Convert y to the head's type."
        )
    matrix = as_matrix(X, whole=True)
    affine = AffineHead(last, matrix)
    weights = affine.weights
    if len(weights) == 1:
        weights = np.vstack([-weights, weights]) / 2
    start = weights.mean(axis=0)
    # Scores that are no logits get a handicap in proportion to their spread.
    unit = 1.0 if affine.gives_logits else float(np.std(matrix @ affine.coef.T)) / 4
    start[-1] -= HANDICAP * affine.has_intercept * unit
    weights = np.vstack([weights, *[start] * len(added)], dtype=affine.coef.dtype)
    classes = np.concatenate([old, added])
    if (old[:-1] < old[1:]).all():
        order = np.argsort(classes)
        weights, classes = weights[order], classes[order]

    coef = np.ascontiguousarray(weights[:, : matrix.shape[1]])
    intercept = weights[:, -1].copy() if affine.has_intercept else None
    if type(last) is LogisticRegression and affine.gives_logits:
        head = copy.copy(last)
        head.coef_, head.classes_ = coef, classes
        head.intercept_ = np.zeros_like(coef[:, 0]) if intercept is None else intercept
    else:
        link = logistic_link if hasattr(last, "predict_proba") else None
        head = LinearClassifier(coef, intercept, classes, link)
        if hasattr(last, "feature_names_in_"):
            head.feature_names_in_ = last.feature_names_in_
    grown = unwrapped.around(head)
    # Without an intercept, a row whose old scores all tie has the new one tie too.
    if not affine.has_intercept and isinstance(protected, Sample):
        parts = blocks.in_blocks(protected.X)
        n_flips = sum(np.sum(grown.predict(p) != model.predict(p)) for p in parts)
        if n_flips:
            raise ValueError(
                f"{n_flips} protected row(s) have equal scores for all classes, and a "
                "new class would take them. Protect no such rows, or give the head an "
                "intercept."
            )
    return grown

"""A model that ends in an affine map: a linear model, or a network's last layer."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils import assert_all_finite

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import is_mapped, precision_of, row_blocks
from skboost._llboost.arrays.stored import Stored, fetch_rows, rows_to_sample
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.data.samples import Sample
from skboost._llboost.data.settings import Settings
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import objectives, wrappers
from skboost._llboost.heads.base import HeadRows, ProtectedRows, WeightsHead
from skboost._llboost.heads.columns import check_names, check_same_scale
from skboost._llboost.heads.linear.adapter import Opened, as_matrix
from skboost._llboost.heads.linear.affine import AffineHead
from skboost._llboost.heads.linear.blocks import HeadPair
from skboost._llboost.heads.linear.networks import (
    OpenedPerceptron,
    OpenedSkorch,
    is_network,
    is_skorch,
)
from skboost._llboost.heads.linear.probing import outputs_of, spread_rows
from skboost._llboost.heads.linear.protected import StoredRows, SummarisedRows
from skboost._llboost.heads.linear.wrapped import (
    OpenedBooster,
    OpenedGLM,
    OpenedPerLabel,
    OpenedThreshold,
)
from skboost._llboost.heads.objectives import links
from skboost._llboost.links.base import Link


def open_estimator(estimator: Any, X: Any) -> Opened:
    """Split a fitted estimator that takes rows like ``X``."""
    if isinstance(estimator, MLPClassifier | MLPRegressor):
        return OpenedPerceptron(estimator, X)
    if isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return OpenedThreshold(estimator, X)
    if isinstance(estimator, MultiOutputClassifier):
        return OpenedPerLabel(estimator, X)
    if getattr(estimator, "booster", None) == "gblinear":
        return OpenedBooster(estimator, X)
    if hasattr(estimator, "coef_") and objectives.read(estimator).response == "exp":
        return OpenedGLM(estimator, X)
    return (OpenedSkorch if is_skorch(estimator) else Opened)(estimator, X)


class LinearHead(WeightsHead):
    """The features are the inputs of the model's own last affine map."""

    more_room = (
        "give trees=True, which fixes each row by a rule of its own (to boost_model, "
        "unfreeze instead)",
    )
    refuses: ClassVar = {
        "length_scale": "length_scale belongs to a kernel. Give one, or leave it out."
    }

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
        self.model, X = model, wrappers.transform(model, new.X)
        self.objective = objectives.read(wrappers.all_layers(model)[-1])
        self.objective.check(is_classifier(model))
        self._opened = open_estimator(wrappers.layers(model)[-1], X)
        self.response = self._opened.response
        self.new = HeadRows(new, *self._features(X, whole=True))
        if isinstance(protected, FeatureSubspace):
            if self.response is not None:
                raise ValueError(
                    "A FeatureSubspace cannot bound the drift of a head with a log "
                    "link, or a logit link. Set protect to the rows."
                )
            check_names(self._opened.head, protected, "protect")
            rows: ProtectedRows = SummarisedRows.of(protected)
        else:
            X = wrappers.transform(model, protected.X)
            rows = ProtectedRows(protected, *self._features(X, whole=False))
        some = (
            self._sample(rows.matrix) if settings.in_passes and rows.has_rows else None
        )
        matrix = (
            rows.matrix if some is None else as_matrix(fetch_rows(rows.matrix, some))
        )
        matrices = matrix, self.new.matrix
        self._affine = affine = AffineHead(self._opened.head, *matrices)
        self.n_outputs, self.has_intercept = len(affine.coef), affine.has_intercept
        self.protected = (
            rows if some is None else self._stored(rows, some, matrix, settings)
        )
        self.classes = (
            affine.estimator.classes_ if is_classifier(affine.estimator) else None
        )
        self.precision = max(precision_of(a.dtype) for a in (affine.coef, matrices[0]))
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
        X = wrappers.transform(self.model, sample.X)
        return HeadRows(sample, *self._features(X, whole=True))

    def scores(self, rows: HeadRows, step: HostArray | None = None) -> HostArray:
        head = self._perturbed(step)
        scores = np.empty((self.n_outputs, rows.matrix.shape[0]))
        for block in row_blocks(rows.matrix, len(scores)):
            part = rows.matrix[block]
            if is_mapped(rows.matrix):
                assert_all_finite(part, input_name="X")
            scores[:, block] = outputs_of(head, part).T
        return scores

    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        if self.classes is None:
            return links.regressor_link(self.objective, scores, y, weights)
        temperature = 1.0 if self._affine.gives_logits else None
        return links.classifier_link(
            scores,
            y,
            weights,
            temperature=temperature,
            threshold=self._opened.threshold,
        )

    def scored(self, step: HostArray | None) -> Any:
        return self._opened.scored(self._perturbed(step))

    def patched(self, step: HostArray | None) -> Any:
        head = copy.deepcopy(self._perturbed(step))
        return wrappers.with_head(self.model, self._opened.closed(head))

    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        X = wrappers.transform(model, X)
        return open_estimator(wrappers.layers(model)[-1], X).outputs(X)

    def identity(self) -> Any:
        plain = self._opened.plain and not self._affine.multilabel
        return self._affine.identity() if plain else None

    def attributes(self, step: HostArray | None) -> dict[str, Any]:
        step = np.zeros_like(self.weights) if step is None else step
        coef, intercept = self._affine.perturbed_weights(step)
        return {"perturbation_": step, "coef_": coef, "intercept_": intercept}

    def _perturbed(self, step: HostArray | None) -> Any:
        affine = self._affine
        return affine.estimator if step is None else affine.perturbed(step)

    def _features(self, X: Any, *, whole: bool) -> tuple[Any, Any]:
        X = self._opened.hidden(X)
        check_names(self._opened.head, X, "X" if whole else "The protected rows")
        if is_mapped(X) and not whole:
            as_matrix(spread_rows(X), whole=True)  # the head is probed on these
        return X, as_matrix(X, whole=whole)

    def _sample(self, matrix: Any) -> HostArray | None:
        """Pick some of the protected rows, if they are too many to hold."""
        classes = getattr(self._opened.head, "classes_", None)
        n_outputs = np.size(self.new.sample.y[0]) if classes is None else len(classes)
        return rows_to_sample(matrix, n_outputs)

    def _stored(
        self, rows: HeadRows, some: HostArray, matrix: Any, settings: Settings
    ) -> StoredRows:
        whole = rows.sample
        along = whole.X, whole.weights, whole.positions
        stored = Stored(
            rows.matrix, self.n_outputs, *along, settings.device, settings.verbose
        )
        sample = Sample(
            matrix, None, None if whole.weights is None else whole.weights[some]
        )
        return StoredRows(sample, matrix, matrix, stored, self.weights, self._pair)

    def _pair(self, model: Any, step: HostArray | None) -> HeadPair | None:
        if wrappers.transformers(model) or is_network(self._opened.estimator):
            return None
        last, affine = wrappers.layers(model)[-1], self._affine
        heads = self._opened, open_estimator(last, self.protected.matrix)
        if type(self._opened) is not Opened:
            return HeadPair(heads, None)
        old = new = affine.coef, affine.intercept
        if step is not None:
            coef, intercept = affine.perturbed_weights(step)
            new = np.atleast_2d(coef), np.resize(intercept, self.n_outputs)
        return HeadPair(heads, [old, new])

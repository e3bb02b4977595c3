"""Linear models behind a link, a threshold, one model a label, or XGBoost's format."""

import copy
import json
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import is_classifier

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.heads import objectives, thresholds, wrappers
from skboost._llboost.heads.linear.adapter import Opened, as_matrix
from skboost._llboost.heads.linear.affine import AffineHead
from skboost._llboost.heads.linear.models import make_head, multilabel_head
from skboost._llboost.heads.linear.probing import outputs_of, refusal
from skboost._llboost.heads.responses import Response


class _Wrapped(Opened):
    """An estimator that takes the head's own features, but predicts otherwise."""

    plain = False

    def scored(self, head: Any) -> Any:
        return self.closed(head)

    def _named(self, head: Any) -> Any:
        if (names := getattr(self.estimator, "feature_names_in_", None)) is not None:
            head.feature_names_in_ = names
        return head


class OpenedGLM(_Wrapped):
    """A Poisson, Gamma or Tweedie regressor. The head gives its log-predictions."""

    response = Response("exp")

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator = estimator
        intercept = estimator.intercept_ if estimator.fit_intercept else None
        self.head = self._named(make_head(estimator.coef_, intercept).estimator)

    def closed(self, head: Any) -> Any:
        model = copy.deepcopy(self.estimator)
        model.coef_, model.intercept_ = head.coef_, head.intercept_
        return model


class OpenedThreshold(_Wrapped):
    """A ``FixedThresholdClassifier`` or a ``TunedThresholdClassifierCV``."""

    def __init__(self, estimator: Any, X: Any) -> None:
        # The rows have already passed any Pipeline inside.
        self._layers = wrappers.all_layers(estimator)
        self.head = self._layers[-1]
        self.estimator = wrappers.with_decider(estimator, self.head)
        matrix = as_matrix(X, whole=True)
        affine = AffineHead(self.head, matrix, matrix)
        uses_proba = thresholds.cuts_probabilities(estimator)
        if len(affine.coef) > 1 or (uses_proba and not affine.gives_logits):
            raise refusal(estimator, "its threshold is not on one logit or one score")
        self.threshold = thresholds.find_threshold(estimator, logit)[0]

    def closed(self, head: Any) -> Any:
        return wrappers.rebuild(self._layers, head)

    def scored(self, head: Any) -> Any:
        return wrappers.with_decider(self.estimator, head)


class OpenedPerLabel(_Wrapped):
    """A ``MultiOutputClassifier`` of linear models, one for each label."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator, matrix = estimator, as_matrix(X, whole=True)
        self._parts = [
            AffineHead(part, matrix, matrix) for part in estimator.estimators_
        ]
        if any(classes.tolist() != [0, 1] for classes in estimator.classes_):
            raise refusal(estimator, "not all of its outputs are labels of 0 and 1")
        weights = np.vstack([part.weights for part in self._parts])
        intercept = weights[:, -1] if self._parts[0].has_intercept else None
        coef = weights[:, : matrix.shape[1]].astype(self._parts[0].coef.dtype)
        self.head = self._named(multilabel_head(coef, intercept))
        self.head.probabilities = self._parts[0].gives_logits

    def closed(self, head: Any) -> Any:
        weights = head.coef_
        if head.fit_intercept:
            weights = np.column_stack([weights, head.intercept_])
        model = copy.copy(self.estimator)
        model.estimators_ = [
            copy.deepcopy(part.perturbed(row - part.weights))
            for part, row in zip(self._parts, weights, strict=True)
        ]
        return model

    def _ask(self, method: str, X: Any) -> HostArray:
        values = super()._ask(method, X)
        return values if method == "predict" else values[:, :, 1].T

    def _scores(self, features: Any) -> HostArray:
        parts = [outputs_of(part, features) for part in self.estimator.estimators_]
        return np.hstack(parts).T


class OpenedBooster(Opened):
    """XGBoost's linear booster, which holds its weights in float32."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator, objective = estimator, objectives.read(estimator)
        if np.nan_to_num(objective.layout.missing) != 0:
            raise refusal(estimator, f"it leaves out cells of {estimator.missing}")
        if not is_classifier(estimator) and objective.response in ("exp", "sigmoid"):
            self.response, self.plain = Response(objective.response), False
        self._stored = json.loads(estimator.get_booster().save_raw("json"))
        self._model = self._stored["learner"]["gradient_booster"]["model"]
        width = estimator.n_features_in_
        self._weights = np.array(self._model["weights"], np.float32).reshape(
            width + 1, -1
        )
        # The margin at the origin is the bias plus the base score.
        self._origin = self._scores(np.zeros((1, width), np.float32))[:, 0]
        coef, classes = self._weights[:-1].T, getattr(estimator, "classes_", None)
        if len(coef) == 1 and not is_classifier(estimator):
            coef = coef[0]
        self.head = make_head(coef, self._origin, classes).estimator
        if (names := estimator.get_booster().feature_names) is not None:
            self.head.feature_names_in_ = np.array(names, dtype=object)

    def closed(self, head: Any) -> Any:
        bias = self._weights[-1] + (head.intercept_ - self._origin)
        weights = np.vstack([np.atleast_2d(head.coef_).T, bias])
        self._model["weights"] = weights.ravel().tolist()
        model = copy.deepcopy(self.estimator)
        model.get_booster().load_model(
            bytearray(json.dumps(self._stored, ensure_ascii=False), "utf-8")
        )
        return model

    def scored(self, head: Any) -> Any:
        return head if self.plain else self.closed(head)

    def _ask(self, method: str, X: Any) -> HostArray:
        return getattr(self.estimator, method)(X, validate_features=False)

    def _scores(self, features: Any) -> HostArray:
        margins = self.estimator.predict(
            features, output_margin=True, validate_features=False
        )
        return margins.reshape(len(margins), -1).T.astype(np.float64)

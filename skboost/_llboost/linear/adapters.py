"""Fitted estimators as hidden layers and an affine map, with one adapter a kind.

An adapter gives ``LinearHead`` the map as a plain linear model, and puts a changed one
back. ``adapter_for`` picks it.
"""

import copy
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.base import is_classifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from skboost._llboost.core.constraints import Outputs
from skboost._llboost.core.links import Response
from skboost._llboost.linear.affine import AffineHead, call_unnamed, outputs_of, refusal
from skboost._llboost.models import wrappers
from skboost._llboost.models.libraries import read_objective
from skboost._llboost.models.linear_models import make_head, multilabel_head
from skboost._llboost.models.scores import cuts_probabilities, find_threshold
from skboost._llboost.models.wrappers import Unwrapped
from skboost._utils.backend import HostArray
from skboost._utils.blocks import is_unread, row_blocks
from skboost._utils.containers import FEATURE_FORMAT, as_net_input, ask, is_skorch

_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda values: values,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}


class LinearAdapter:
    """An estimator as ``hidden`` layers and an affine ``head``; here, just a head."""

    #: Whether the estimator predicts just as its head does.
    plain = True
    #: The score above which a classifier of two classes predicts the second.
    threshold = 0.0
    #: From a regressor's scores to its predictions, unless they are equal.
    response: Response | None = None

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator = self.head = estimator

    def hidden(self, X: Any) -> Any:
        """Return the rows as the head gets them."""
        return X

    def with_head(self, head: Any) -> Any:
        """Return an estimator of the original kind, with ``head`` as its head."""
        return head

    def scored(self, head: Any) -> Any:
        """Return what a scorer is given, together with the ``hidden`` rows."""
        return head

    def outputs(self, X: Any) -> Iterator[Outputs]:
        """Run the estimator's own methods on a block of the rows at a time."""
        matrix, hidden = as_matrix(X, finite=False), self.hidden(X)
        features = matrix if hidden is X else hidden
        for rows in row_blocks(features, len(getattr(self.head, "classes_", "1"))):
            run = partial(self._call, X=matrix[rows])
            if not is_classifier(self.head):
                predictions = run("predict").astype(np.float64, copy=False)
                yield Outputs(predictions.reshape(len(predictions), -1).T)
                continue
            scores = self._scores(features[rows])
            has_proba = hasattr(self.estimator, "predict_proba")
            probabilities = partial(run, "predict_proba") if has_proba else None
            labels = self._labels(run("predict"), len(scores))
            yield Outputs(scores, labels, probabilities)

    def margins(self, X: Any) -> Iterator[Outputs]:
        """Yield the head's scores alone, for rows that are too many for more."""
        matrix = as_matrix(self.hidden(X), finite=False)
        for rows in row_blocks(matrix, len(getattr(self.head, "classes_", "1"))):
            yield Outputs(self._scores(matrix[rows]))

    def _call(self, method: str, X: Any) -> HostArray:
        return call_unnamed(self.estimator, method, X)

    def _scores(self, features: Any) -> HostArray:
        return outputs_of(self.head, features).T

    def _labels(self, predictions: HostArray, n_outputs: int) -> HostArray:
        """Lay out what ``predict`` gave as a link does its labels."""
        if predictions.ndim > 1 and predictions.shape[1] == n_outputs > 1:
            return predictions.T == 1
        classes = np.asarray(self.head.classes_)
        if n_outputs == 1:
            return predictions.reshape(1, -1) == classes[-1]
        order = np.argsort(classes)
        return order[np.searchsorted(classes[order], predictions.reshape(1, -1))]


def as_matrix(X: Any, *, finite: bool = True, whole: bool = False) -> Any:
    """Return features as a matrix. Rows elsewhere are left unread, unless ``whole``."""
    if is_unread(X) and not whole:
        return X
    plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.char in "fd"
    if plain and X.dtype.isnative and (not finite or np.isfinite(X).all()):
        return X
    return check_array(X, input_name="X", ensure_all_finite=finite, **FEATURE_FORMAT)


class _SameFeatures(LinearAdapter):
    """An estimator that takes the head's own features, but predicts otherwise."""

    plain = False

    def scored(self, head: Any) -> Any:
        return self.with_head(head)

    def _named(self, head: Any) -> Any:
        """Give a head the names of the estimator's columns."""
        if (names := getattr(self.estimator, "feature_names_in_", None)) is not None:
            head.feature_names_in_ = names
        return head


class GLMAdapter(_SameFeatures):
    """A Poisson, Gamma or Tweedie regressor. The head gives its log-predictions."""

    response = Response("exp")

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator = estimator
        intercept = estimator.intercept_ if estimator.fit_intercept else None
        self.head = self._named(make_head(estimator.coef_, intercept).estimator)

    def with_head(self, head: Any) -> Any:
        model = copy.deepcopy(self.estimator)
        model.coef_, model.intercept_ = head.coef_, head.intercept_
        return model


class ThresholdAdapter(_SameFeatures):
    """A ``FixedThresholdClassifier`` or a ``TunedThresholdClassifierCV``."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator, self.head = estimator, estimator.estimator_
        affine = AffineHead(self.head, as_matrix(X, whole=True))
        uses_proba = cuts_probabilities(estimator)
        if len(affine.coef) > 1 or (uses_proba and not affine.gives_logits):
            raise refusal(estimator, "its threshold is not on one logit or one score")
        self.threshold = find_threshold(estimator, logit)[0]

    def scored(self, head: Any) -> Any:
        return wrappers.with_decider(self.estimator, head)


class PerLabelAdapter(_SameFeatures):
    """A ``MultiOutputClassifier`` of linear models, one for each label."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator, matrix = estimator, as_matrix(X, whole=True)
        self._parts = [AffineHead(part, matrix) for part in estimator.estimators_]
        if any(classes.tolist() != [0, 1] for classes in estimator.classes_):
            raise refusal(estimator, "not all of its outputs are labels of 0 and 1")
        weights = np.vstack([part.weights for part in self._parts])
        intercept = weights[:, -1] if self._parts[0].has_intercept else None
        coef = weights[:, : matrix.shape[1]].astype(self._parts[0].coef.dtype)
        self.head = self._named(multilabel_head(coef, intercept))
        self.head.probabilities = self._parts[0].gives_logits

    def with_head(self, head: Any) -> Any:
        weights = head.coef_
        if head.fit_intercept:
            weights = np.column_stack([weights, head.intercept_])
        model = copy.copy(self.estimator)
        model.estimators_ = [
            copy.deepcopy(part.perturbed(row - part.weights))
            for part, row in zip(self._parts, weights, strict=True)
        ]
        return model

    def _call(self, method: str, X: Any) -> HostArray:
        values = super()._call(method, X)
        return values if method == "predict" else values[:, :, 1].T

    def _scores(self, features: Any) -> HostArray:
        parts = [outputs_of(part, features) for part in self.estimator.estimators_]
        return np.hstack(parts).T


class GBLinearAdapter(LinearAdapter):
    """XGBoost's linear booster, which holds its weights in float32."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator, objective = estimator, read_objective(estimator)
        if np.nan_to_num(objective.layout.missing) != 0:
            raise refusal(estimator, f"it leaves out cells of {estimator.missing}")
        if not is_classifier(estimator) and objective.response in ("exp", "sigmoid"):
            self.response, self.plain = Response(objective.response), False
        self._stored = json.loads(estimator.get_booster().save_raw("json"))
        self._model = self._stored["learner"]["gradient_booster"]["model"]
        width = estimator.n_features_in_
        self._weights = np.float32(self._model["weights"]).reshape(width + 1, -1)
        # The margin at the origin is the bias plus the base score.
        self._origin = self._scores(np.zeros((1, width), np.float32))[:, 0]
        coef, classes = self._weights[:-1].T, getattr(estimator, "classes_", None)
        if len(coef) == 1 and not is_classifier(estimator):
            coef = coef[0]
        self.head = make_head(coef, self._origin, classes).estimator
        if (names := estimator.get_booster().feature_names) is not None:
            self.head.feature_names_in_ = np.array(names, dtype=object)

    def with_head(self, head: Any) -> Any:
        bias = self._weights[-1] + (head.intercept_ - self._origin)
        weights = np.vstack([np.atleast_2d(head.coef_).T, bias])
        self._model["weights"] = weights.ravel().tolist()
        model = copy.deepcopy(self.estimator)
        text = json.dumps(self._stored, ensure_ascii=False)
        model.get_booster().load_model(bytearray(text, "utf-8"))
        return model

    def scored(self, head: Any) -> Any:
        return head if self.plain else self.with_head(head)

    def _call(self, method: str, X: Any) -> HostArray:
        return getattr(self.estimator, method)(X, validate_features=False)

    def _scores(self, features: Any) -> HostArray:
        margins = self.estimator.predict(
            features, output_margin=True, validate_features=False
        )
        return margins.reshape(len(margins), -1).T.astype(np.float64)


class MLPAdapter(LinearAdapter):
    """One of scikit-learn's MLPs."""

    def __init__(self, estimator: Any, X: Any) -> None:
        link = estimator.out_activation_
        if link not in ("identity", "logistic", "softmax"):
            raise refusal(estimator, "its loss adds a link function")
        self.estimator, classes = estimator, getattr(estimator, "classes_", None)
        weights = estimator.coefs_[-1].T, estimator.intercepts_[-1]
        if link == "logistic" and estimator.n_outputs_ > 1:
            self.head = multilabel_head(*weights)
        else:
            self.head = make_head(*weights, classes).estimator

    def hidden(self, X: Any) -> Any:
        """Return the last hidden layer's activations."""
        mlp = self.estimator
        X = validate_data(mlp, X, reset=False, **FEATURE_FORMAT)
        for weights, offsets in zip(mlp.coefs_[:-1], mlp.intercepts_[:-1], strict=True):
            X = _ACTIVATIONS[mlp.activation](X @ weights + offsets)
        return X

    def with_head(self, head: Any) -> Any:
        """Return a copy of the MLP with a new last layer."""
        mlp = copy.deepcopy(self.estimator)
        mlp.coefs_[-1] = head.coef_.T.copy()
        mlp.intercepts_[-1] = head.intercept_.copy()
        return mlp


class SkorchAdapter(LinearAdapter):
    """A skorch net, whose last layer is found by running it on ``X``."""

    def __init__(self, estimator: Any, X: Any) -> None:
        from skboost._llboost.models.torch_layer import find_last_layer

        check_is_plain_net(estimator)
        self.estimator = net = copy_net(estimator)
        if net.get_params_for("iterator_valid").get("shuffle"):
            net.iterator_valid__shuffle = False
        run = partial(self._run, X, first_only=True)
        self._last = find_last_layer(net.module_, run).probed(run)
        if not self._last.is_plain:
            raise refusal(net, "its last layer is tied or not affine (see skboost.nn)")
        if self._last.layout != "samples":
            raise refusal(estimator, "its last layer runs per token (see skboost.nn)")
        kind = "classes" if is_classifier(net) else "values"
        self.head = self._last.head(kind).estimator

    def hidden(self, X: Any) -> Any:
        """Return the last layer's inputs."""
        return self._last.record(lambda: self._run(X, first_only=False))[0]

    def outputs(self, X: Any) -> Iterator[Outputs]:
        """Yield the net's labels, and the scores that its layer gives on the way."""
        predictions = []
        scores = self._last.record(lambda: predictions.append(self._call("predict", X)))
        if not is_classifier(self.head):
            values = predictions[0].astype(np.float64)
            yield Outputs(values.reshape(len(values), -1).T)
            return
        columns = scores[1].T.astype(np.float64)
        labels = self._labels(predictions[0], len(columns))
        yield Outputs(columns, labels, partial(self._call, "predict_proba", X))

    def with_head(self, head: Any) -> Any:
        """Return a copy of the net, with a new last layer."""
        net = copy_net(self.estimator)
        self._last.write(net.module_, head.coef_, head.intercept_)
        return net

    def _call(self, method: str, X: Any) -> Any:
        import torch

        with torch.random.fork_rng([]):
            return ask(self.estimator, method, X)

    def _run(self, X: Any, *, first_only: bool) -> Any:
        """Return the net's outputs for the first batch, or a list of them all."""
        import torch

        with torch.random.fork_rng([]):  # a DataLoader draws from the global generator
            outputs = self.estimator.forward_iter(as_net_input(self.estimator, X))
            return next(outputs) if first_only else list(outputs)


def check_is_plain_net(estimator: Any) -> None:
    """Refuse a skorch net that decides otherwise than its scores do."""
    if getattr(estimator, "threshold", 0.5) != 0.5:
        raise refusal(estimator, "it has a threshold of its own")
    if callable(estimator.predict_nonlinearity):
        raise refusal(estimator, "it has a predict_nonlinearity of its own")


def copy_net(net: Any) -> Any:
    """Return a deep copy of a skorch net."""
    from skboost._llboost.models.torch_layer import copy_with

    # skorch's own copying goes through pickle, which refuses local classes.
    twin = object.__new__(type(net))
    vars(twin).update(copy_with(vars(net), net.module_))
    return twin


def adapter_for(unwrapped: Unwrapped, X: Any) -> LinearAdapter:
    """Return the adapter for a fitted model whose last layer takes rows like ``X``."""
    estimator = unwrapped.last
    if unwrapped.thresholded is not None:
        thresholded = wrappers.with_decider(unwrapped.thresholded, estimator)
        return ThresholdAdapter(thresholded, X)
    if isinstance(estimator, MLPClassifier | MLPRegressor):
        return MLPAdapter(estimator, X)
    if isinstance(estimator, MultiOutputClassifier):
        return PerLabelAdapter(estimator, X)
    if getattr(estimator, "booster", None) == "gblinear":
        return GBLinearAdapter(estimator, X)
    if hasattr(estimator, "coef_") and read_objective(estimator).response == "exp":
        return GLMAdapter(estimator, X)
    return (SkorchAdapter if is_skorch(estimator) else LinearAdapter)(estimator, X)

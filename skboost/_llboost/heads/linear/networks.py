"""Fitted networks as heads: hidden layers that make features, and a last layer."""

import copy
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import is_classifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils.validation import validate_data

from skboost._llboost.arrays.rows import FEATURE_FORMAT
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.heads.linear.adapter import Opened
from skboost._llboost.heads.linear.models import make_head, multilabel_head
from skboost._llboost.heads.linear.probing import refusal
from skboost._llboost.subspace.sources import is_table

_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda values: values,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}


class OpenedPerceptron(Opened):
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

    def closed(self, head: Any) -> Any:
        """Return a copy of the MLP with a new last layer."""
        mlp = copy.deepcopy(self.estimator)
        mlp.coefs_[-1], mlp.intercepts_[-1] = (
            head.coef_.T.copy(),
            head.intercept_.copy(),
        )
        return mlp


class OpenedSkorch(Opened):
    """A skorch net, whose last layer is found by running it on ``X``."""

    def __init__(self, estimator: Any, X: Any) -> None:
        from skboost._llboost.heads.torch.last_layer import find_last_layer

        check_is_plain_net(estimator)
        self.estimator = net = copy_net(estimator)
        if net.get_params_for("iterator_valid").get("shuffle"):
            net.iterator_valid__shuffle = False
        run = partial(self._run, X, first_only=True)
        self._last = find_last_layer(net.module_, run).probed(run)
        if not self._last.is_plain:
            raise refusal(
                estimator, "its last layer is tied or not affine (see skboost.nn)"
            )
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
        scores = self._last.record(lambda: predictions.append(self._ask("predict", X)))
        if not is_classifier(self.head):
            values = predictions[0].astype(np.float64)
            yield Outputs(values.reshape(len(values), -1).T)
            return
        columns = scores[1].T.astype(np.float64)
        labels = self._labels(predictions[0], len(columns))
        yield Outputs(columns, labels, partial(self._ask, "predict_proba", X))

    def closed(self, head: Any) -> Any:
        """Return a copy of the net, with a new last layer."""
        net = copy_net(self.estimator)
        self._last.write(net.module_, head.coef_, head.intercept_)
        return net

    def _ask(self, method: str, X: Any) -> Any:
        import torch

        with torch.random.fork_rng([]):
            return getattr(self.estimator, method)(as_net_input(self.estimator, X))

    def _run(self, X: Any, *, first_only: bool) -> Any:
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
    from skboost._llboost.heads.torch.copies import copy_with

    # skorch's own copying goes through pickle, which refuses local classes.
    twin = object.__new__(type(net))
    vars(twin).update(copy_with(vars(net), net.module_))
    return twin


def is_skorch(estimator: Any) -> bool:
    """Tell whether ``estimator`` is a skorch net, without importing skorch."""
    return "skorch" in sys.modules and isinstance(
        estimator, sys.modules["skorch"].NeuralNet
    )


def is_network(estimator: Any) -> bool:
    """Tell whether ``estimator`` has hidden layers before its head."""
    return isinstance(estimator, MLPClassifier | MLPRegressor) or is_skorch(estimator)


def as_net_input(estimator: Any, X: Any) -> Any:
    """Give a fitted skorch net floats of its own precision; leave all else alone."""
    if not is_skorch(estimator) or isinstance(X, dict):
        return X
    rows = np.asarray(X) if isinstance(X, list) or is_table(X) else X
    if not isinstance(rows, np.ndarray) or rows.dtype.kind != "f":
        return rows
    import torch

    return torch.tensor(
        np.ascontiguousarray(rows), dtype=next(estimator.module_.parameters()).dtype
    )

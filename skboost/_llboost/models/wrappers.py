"""Finding the last step inside Pipelines, searches, thresholds and frozen models.

``unwrap`` returns one record of a model's layers. Heads use it to send rows to the last
step, and to put a patched step back in its place.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sklearn import get_config
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skboost._llboost.core.head import Sample
from skboost._utils.containers import is_skorch

Thresholded = FixedThresholdClassifier | TunedThresholdClassifierCV


@dataclass(frozen=True)
class Unwrapped:
    """A model as its ``layers``: itself and all that it wraps, the outermost first."""

    layers: tuple[Any, ...]

    @property
    def last(self) -> Any:
        """The innermost layer, which computes the scores."""
        return self.layers[-1]

    @property
    def original(self) -> Any:
        """The same, under any corrections that earlier patches have added."""
        return getattr(self.last, "uncorrected", self.last)

    @property
    def steps(self) -> list[Any]:
        """The transformers that rows pass on their way to the last layer, in order."""
        return [
            step
            for pipeline in self.of_type(Pipeline)
            for _, step in pipeline.steps[:-1]
            # imbalanced-learn's samplers act in fit alone.
            if step not in (None, "passthrough") and not hasattr(step, "fit_resample")
        ]

    @property
    def target_transformers(self) -> list[Any]:
        """The transformers that targets pass on their way there, in order."""
        return [each.transformer_ for each in self.of_type(TransformedTargetRegressor)]

    @property
    def thresholded(self) -> Any:
        """The outermost threshold classifier, or None."""
        return next(iter(self.of_type(Thresholded)), None)

    def of_type(self, kind: Any) -> list[Any]:
        """List the layers of that class."""
        return [layer for layer in self.layers if isinstance(layer, kind)]

    def transform(self, X: Any) -> Any:
        """Return the user's rows as the last layer gets them."""
        for step in self.steps:
            X = step.transform(X)
        return X

    def around(self, last: Any, copier: Callable[[Any], Any] = copy.deepcopy) -> Any:
        """Return another last layer, in copies of those that act on its predictions."""
        for layer in reversed(self.layers[:-1]):
            if isinstance(layer, Pipeline):
                twin = copy.copy(layer)
                twin.steps = [*copier(layer.steps[:-1]), (layer.steps[-1][0], last)]
            elif isinstance(layer, Thresholded):
                twin = with_decider(layer, last)
            elif isinstance(layer, TransformedTargetRegressor):
                twin = copy.copy(layer)
                twin.regressor_, twin.transformer_ = last, copier(layer.transformer_)
            else:
                continue
            last = twin
        return last


def unwrap(model: Any, *, targets: bool = True) -> Unwrapped:
    """List the layers of a model, which need not be fitted.

    Unless ``targets``, a ``TransformedTargetRegressor`` counts as the last layer.
    """
    layers = [model]
    while (inner := _inner(layers[-1], targets)) is not None:
        layers.append(inner)
    return Unwrapped(tuple(layers))


def _inner(model: Any, targets: bool) -> Any:
    """Return the model that ``model`` hands its rows to, or None if there is none."""
    if isinstance(model, FrozenEstimator):
        return model.estimator
    if isinstance(model, Pipeline):
        return model[-1]
    if isinstance(model, TransformedTargetRegressor):
        return getattr(model, "regressor_", model.regressor) if targets else None
    if hasattr(model, "best_estimator_"):
        return model.best_estimator_
    # A threshold, a search that is not fitted yet, or an LLBoost estimator.
    ours = hasattr(model, "error_score") or hasattr(model, "protect")
    if ours or isinstance(model, Thresholded):
        return getattr(model, "estimator_", getattr(model, "estimator", None))
    return None


def is_frozen(model: Any) -> bool:
    """Tell whether fitting ``model`` leaves its head as it is."""
    return isinstance(model, FrozenEstimator) or (
        isinstance(model, Pipeline) and is_frozen(model[-1])
    )


def check_fitted(model: Any) -> None:
    """Raise unless ``model`` can predict, as a threshold around a fitted one can."""
    cutter = unwrap(model).thresholded
    bare = isinstance(cutter, FixedThresholdClassifier)
    check_is_fitted(
        cutter.estimator if bare and not hasattr(cutter, "estimator_") else model
    )


def is_fitted(model: Any) -> bool:
    """Tell whether ``model`` has been fitted."""
    try:
        check_fitted(model)
    except NotFittedError:
        return False
    return True


def with_decider(thresholded: Any, classifier: Any) -> Any:
    """Return a copy of a threshold classifier, around another classifier."""
    twin = copy.copy(thresholded)
    twin.estimator_ = classifier
    if not hasattr(thresholded, "estimator_") or is_frozen(thresholded.estimator):
        twin.estimator = FrozenEstimator(classifier)  # or the old one would ship too
    return twin


def without_history(model: Any) -> Any:
    """Return a frozen boosted model without its own head and rows; all else as it is.

    It is never fitted again, and a chain of them would hold every row many times over.
    """
    inner = model.estimator if isinstance(model, FrozenEstimator) else None
    if "perturbation_" not in getattr(inner, "__dict__", ()):
        return model
    bare = object.__new__(type(inner))
    vars(bare).update(
        vars(inner), estimator=None, protect=None, holdout=None, _rounds=None
    )
    return FrozenEstimator(bare)


def fit_clone(model: Any, sample: Sample) -> Any:
    """Fit a clone of ``model``, passing the weights to each step that takes them.

    Before a frozen head, steps that are fitted already are part of the user's model.
    Fitting them again would move its outputs.
    """
    if is_frozen(model):
        if isinstance(model, FrozenEstimator) or all(
            map(is_fitted, unwrap(model).steps)
        ):
            return model
        return clone(_with_fitted_steps_frozen(model)).fit(sample.X, sample.y)
    if sample.weights is None:
        return clone(model).fit(sample.X, sample.y)
    head = unwrap(model).last
    if not _weight_arguments(head):
        raise ValueError(
            f"{type(head).__name__}.fit takes no sample_weight. Leave the weights out, "
            "or fit the head yourself and wrap it in FrozenEstimator."
        )
    routed = get_config()["enable_metadata_routing"]
    names = ["sample_weight"] if routed else _weight_arguments(model)
    return clone(model).fit(sample.X, sample.y, **dict.fromkeys(names, sample.weights))


def _with_fitted_steps_frozen(step: Any) -> Any:
    if step in (None, "passthrough") or isinstance(step, FrozenEstimator):
        return step
    if not isinstance(step, Pipeline):
        return FrozenEstimator(step) if is_fitted(step) else step
    pipeline = copy.copy(step)
    pipeline.steps = [(name, _with_fitted_steps_frozen(s)) for name, s in step.steps]
    return pipeline


def _weight_arguments(model: Any) -> list[str]:
    if isinstance(model, Pipeline):
        return [
            f"{name}__{argument}"
            for name, step in model.steps
            for argument in _weight_arguments(step)
        ]
    if has_fit_parameter(model, "sample_weight"):
        return ["sample_weight"]
    # Meta-estimators that take **fit_params pass them on.
    forwards = any(has_fit_parameter(model, name) for name in ("params", "fit_params"))
    inner = getattr(model, "estimator", getattr(model, "regressor", None))
    return _weight_arguments(inner) if forwards else []


def is_network(estimator: Any) -> bool:
    """Tell whether ``estimator`` has hidden layers before its head."""
    return isinstance(estimator, MLPClassifier | MLPRegressor) or is_skorch(estimator)

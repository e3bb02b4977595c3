"""Find the head inside Pipelines, searches, frozen and boosted models."""

import copy
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from sklearn import get_config
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skboost._llboost.data.samples import Sample

Thresholded = FixedThresholdClassifier | TunedThresholdClassifierCV


def _inner(model: Any) -> Any:
    """Return the model that ``model`` hands its rows to, or None if it is the head."""
    if isinstance(model, FrozenEstimator):
        return model.estimator
    if isinstance(model, Pipeline):
        return model[-1]
    if hasattr(model, "best_estimator_"):
        return model.best_estimator_
    if hasattr(model, "perturbation_"):
        return model.estimator_
    # Searches and boosters that are not fitted yet.
    if hasattr(model, "error_score") or hasattr(model, "protect"):
        return getattr(model, "estimator", None)
    return None


def layers(model: Any) -> list[Any]:
    """List ``model`` and all that it wraps, down to the head."""
    return [] if model is None else [model, *layers(_inner(model))]


def all_layers(model: Any) -> list[Any]:
    """List those, and go on through thresholds and transformed targets."""
    outer = layers(model)
    if isinstance(last := outer[-1], Thresholded):
        return outer + all_layers(getattr(last, "estimator_", last.estimator))
    if isinstance(last, TransformedTargetRegressor):
        inner = getattr(last, "regressor_", last.regressor)
        return outer if inner is None else outer + all_layers(inner)
    return outer


def transformers(model: Any) -> list[Any]:
    """List in order the Pipeline steps that rows pass on their way to the head.

    A threshold may stand around them, but transformed targets are part of the head.
    """
    outer = takewhile(
        lambda layer: not isinstance(layer, TransformedTargetRegressor),
        all_layers(model),
    )
    return steps_in(list(outer))


def all_transformers(model: Any) -> list[Any]:
    """List those on the way to the last of ``all_layers``."""
    return steps_in(all_layers(model))


def target_transformers(model: Any) -> list[Any]:
    """List in order what targets pass on their way to the last of ``all_layers``."""
    return [
        layer.transformer_
        for layer in all_layers(model)
        if isinstance(layer, TransformedTargetRegressor)
    ]


def steps_in(some_layers: list[Any]) -> list[Any]:
    """List in order the transformers of the Pipelines among these layers."""
    return [
        step
        for layer in some_layers
        if isinstance(layer, Pipeline)
        for _, step in layer.steps[:-1]
        # imbalanced-learn's samplers act in fit alone.
        if step not in (None, "passthrough") and not hasattr(step, "fit_resample")
    ]


def is_frozen(model: Any) -> bool:
    """Tell whether fitting ``model`` leaves its head as it is."""
    return isinstance(model, FrozenEstimator) or (
        isinstance(model, Pipeline) and is_frozen(model[-1])
    )


def check_fitted(model: Any) -> None:
    """Raise unless ``model`` can predict, as a threshold around a fitted one can."""
    last = layers(model)[-1]
    bare = isinstance(last, FixedThresholdClassifier) and not hasattr(
        last, "estimator_"
    )
    check_is_fitted(last.estimator if bare else model)


def is_fitted(model: Any) -> bool:
    """Tell whether ``model`` has been fitted."""
    try:
        check_fitted(model)
    except NotFittedError:
        return False
    return True


def with_head(model: Any, head: Any) -> Any:
    """Return ``head`` behind copies of the transformers of ``model``."""
    return rebuild(layers(model), head)


def rebuild(
    some_layers: list[Any], last: Any, copier: Callable[[Any], Any] = copy.deepcopy
) -> Any:
    """Return ``last`` in the place of the last layer, in copies of those that act."""
    for layer in reversed(some_layers[:-1]):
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


def transform(model: Any, X: Any) -> Any:
    """Return the rows as the head of ``model`` gets them."""
    return through(transformers(model), X)


def through(steps: list[Any], X: Any) -> Any:
    """Return the rows after these transformers."""
    for step in steps:
        X = step.transform(X)
    return X


def fit_clone(model: Any, sample: Sample) -> Any:
    """Fit a clone of ``model``, passing the weights to each step that takes them.

    Before a frozen head, steps that are fitted already are part of the user's model.
    Fitting them again would move its outputs.
    """
    if is_frozen(model):
        if isinstance(model, FrozenEstimator) or all(
            map(is_fitted, transformers(model))
        ):
            return model
        return clone(_with_fitted_steps_frozen(model)).fit(sample.X, sample.y)
    if sample.weights is None:
        return clone(model).fit(sample.X, sample.y)
    head = layers(model)[-1]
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

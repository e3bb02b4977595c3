"""Checks of parameters, of how rows are given, and of what runs along them."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skboost._llboost.arrays.backend import HostArray, to_host
from skboost._llboost.arrays.devices import check_device
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.linear.networks import is_network, is_skorch


def check_weights(weights: Any, n_rows: int, name: str) -> HostArray | None:
    """Return one finite, non-negative float64 weight per row, or None."""
    if weights is None:
        return None
    if isinstance(weights, Real):
        weights = np.full(n_rows, weights)
    weights = check_array(
        to_host(weights), ensure_2d=False, dtype=np.float64, input_name=name
    )
    if weights.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has the shape {weights.shape}; give one weight for each of the "
            f"{n_rows} rows."
        )
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(
            f"{name} must not be negative, and must not be all zero: at least one row "
            "needs a non-zero weight."
        )
    return weights.ravel()


def check_groups(groups: Any, n_rows: int) -> HostArray | None:
    """Return one label of a group per row, or None."""
    if groups is None:
        return None
    groups = _along_rows(groups, n_rows, "groups")
    return groups if groups.dtype.kind in "iu" else groups.astype(str)


def check_must_fix(must_fix: Any, n_rows: int) -> HostArray | None:
    """Return a mask of the rows that have to come out right, or None."""
    if must_fix is None:
        return None
    if isinstance(must_fix, bool | np.bool_):
        return np.full(n_rows, must_fix)
    mask = np.array(np.asarray(to_host(must_fix)).tolist())
    if mask.size and mask.dtype != bool:
        raise ValueError(
            "must_fix must be True or a boolean mask, without gaps. To mark rows by "
            "their positions, give np.isin(np.arange(n_rows), positions)."
        )
    return _along_rows(mask, n_rows, "must_fix")


def _along_rows(values: Any, n_rows: int, name: str) -> HostArray:
    values = np.asarray(to_host(values))
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has the shape {values.shape}; give one value for each of the "
            f"{n_rows} new rows, which are those of X_val if there is one."
        )
    return values.ravel()


def _is_integer(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and _is_between(value, least - 1, math.inf)


def _is_between(value: Any, low: float, high: float) -> bool:
    """Tell whether ``value`` is a number strictly between the bounds."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    return number and low < float(value) < high


def _is_size(value: Any) -> bool:
    return _is_between(value, -1, math.inf) and value >= 0


def _is_one_of(value: Any, *options: str) -> bool:
    return isinstance(value, str) and value in options


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "estimator": (
        "None or an estimator instance",
        lambda v: v is None or (hasattr(v, "fit") and not isinstance(v, type)),
    ),
    "solver": ("'convex' or 'random'", lambda v: _is_one_of(v, "convex", "random")),
    "gamma": (
        "'auto', 'scale' or a finite number >= 0",
        lambda v: _is_one_of(v, "auto", "scale") or _is_size(v),
    ),
    "rank": (
        "None, an int >= 0, or a float in (0, 1) for a share of the energy",
        lambda v: v is None or _is_integer(v, 0) or _is_between(v, 0, 1),
    ),
    "n_candidates": ("an int >= 1", lambda v: _is_integer(v, 1)),
    "scoring": (
        "None, the name of one scorer, or a callable",
        lambda v: v is None or isinstance(v, str) or callable(v),
    ),
    "validation_fraction": ("a float in (0, 1)", lambda v: _is_between(v, 0, 1)),
    "verbose": ("an int >= 0", lambda v: isinstance(v, bool) or _is_integer(v, 0)),
    "preserve": (
        "'auto', 'outputs' or 'labels'",
        lambda v: _is_one_of(v, "auto", "outputs", "labels"),
    ),
    "max_drift": ("None or a finite number >= 0", lambda v: v is None or _is_size(v)),
    "margin": (
        "'auto' or a finite number >= 0",
        lambda v: _is_one_of(v, "auto") or _is_size(v),
    ),
    "kernel": (
        "None, 'laplacian', 'rbf' or a callable",
        lambda v: v is None or _is_one_of(v, "laplacian", "rbf") or callable(v),
    ),
    "length_scale": (
        "'auto' or a finite number > 0",
        lambda v: _is_one_of(v, "auto") or _is_between(v, 0, math.inf),
    ),
    "max_change_rate": (
        "None or a float in (0, 1)",
        lambda v: v is None or _is_between(v, 0, 1),
    ),
    "trees": (
        "'auto', True or False",
        lambda v: isinstance(v, bool | np.bool_) or _is_one_of(v, "auto"),
    ),
    "max_trees": ("an int >= 1", lambda v: _is_integer(v, 1)),
    "new_classes": ("'error' or 'add'", lambda v: _is_one_of(v, "error", "add")),
}


def check_parameters(parameters: dict[str, Any]) -> None:
    """Raise for the first parameter that has no meaning."""
    for name, (allowed, accepts) in _RULES.items():
        if name in parameters and not accepts(parameters[name]):
            raise ValueError(f"{name} must be {allowed}, got {parameters[name]!r}.")
    check_device(parameters.get("device", "cpu"))


def check_protect(parameters: dict[str, Any]) -> None:
    """Raise for a ``protect`` or ``holdout`` that cannot give what is asked of it."""
    protect, holdout = parameters["protect"], parameters["holdout"]
    for name, rows in (("protect", protect), ("holdout", holdout)):
        pair = isinstance(rows, tuple) and len(rows) == 2
        if pair and len(getattr(rows[0], "shape", ())) == 2:
            raise ValueError(
                f"{name} takes the rows alone, with no labels beside them."
            )
    if isinstance(holdout, FeatureSubspace):
        raise ValueError(
            "The rows of holdout are counted, and a FeatureSubspace does not hold "
            "them. Set holdout to the rows."
        )
    if holdout is None and parameters["max_change_rate"] is not None:
        raise ValueError(
            "max_change_rate needs holdout: unlabelled rows like those that the model "
            "serves, which neither trained it nor are protected."
        )
    if not isinstance(protect, FeatureSubspace):
        return
    if parameters.get("preserve") == "labels":
        raise ValueError(
            "preserve='labels' needs the protected rows, and a FeatureSubspace does "
            "not hold them. Set protect to the rows, or use preserve='outputs'."
        )
    if parameters["max_drift"] is not None:
        raise ValueError(
            "max_drift and kernel need the protected rows, and a FeatureSubspace does "
            "not hold them. Set protect to the rows."
        )


def check_fit_arguments(
    model: Any, protect: Any, X_val: Any, y_val: Any, sample_weight_val: Any
) -> None:
    """Raise unless the arguments say in one way which rows are new."""
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    if X_val is None and sample_weight_val is not None:
        raise ValueError("sample_weight_val needs X_val and y_val.")
    if X_val is not None and protect is not None:
        raise ValueError(
            "Give X_val or protect, not both. With protect, pass the new "
            "rows as X; with X_val, pass the protected rows as X."
        )
    head = wrappers.layers(model)[-1]
    if wrappers.is_frozen(model):
        wrappers.check_fitted(model)
        if X_val is None and protect is None:
            raise ValueError(
                "A frozen head needs to know which rows to protect. Either call "
                "fit(X_train, y_train, X_val=..., y_val=...), or set "
                "protect=X_train and call fit on the new rows."
            )
    elif protect is not None or is_skorch(head):
        raise ValueError(
            "With protect, or a skorch net, the head is used as it is. Fit it first, "
            "and wrap it in sklearn.frozen.FrozenEstimator."
        )
    elif wrappers.is_fitted(model):
        raise ValueError(
            "The model is already fitted, and would be cloned and fitted again, which "
            "loses its predictions. To patch it as it is, wrap it in "
            "sklearn.frozen.FrozenEstimator. To fit it again, pass clone(model)."
        )
    transforms = wrappers.transformers(model) or is_network(head)
    if isinstance(protect, FeatureSubspace) and transforms:
        raise ValueError(
            "A FeatureSubspace cannot pass through a Pipeline's transformers or a "
            "network's hidden layers. Either set protect to the rows, or boost the "
            "last step alone, and summarise the features that it takes."
        )

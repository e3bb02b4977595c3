"""Checks of an estimator's parameters, and of the arrays that run along its rows.

``base`` calls them before any row is read. The parameters ``protect`` and ``holdout``
hold the user's rows, so ``Omitted`` takes their place in a ``repr`` or a pickle.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import check_array

from skboost._llboost.core.refusals import refuse
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models import wrappers
from skboost._llboost.models.libraries import is_made_of_trees
from skboost._llboost.models.wrappers import is_network, unwrap
from skboost._llboost.trees.rules import as_rules
from skboost._utils.backend import HostArray, check_device, to_host
from skboost._utils.containers import count_rows, is_skorch

#: The parameters that hold rows.
ROW_PARAMETERS = "protect", "holdout"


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
            "must_fix must be True or a boolean mask, with no missing value. To mark "
            "rows by their positions, give np.isin(np.arange(n_rows), positions)."
        )
    return _along_rows(mask, n_rows, "must_fix")


def check_labelled(y: Any, must_fix: Any) -> None:
    """Raise if rows have to come out right, and nothing says what that is."""
    if y is None and np.any(to_host(must_fix)):
        raise ValueError("must_fix needs y, which says what those rows have to give.")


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
    "ignore_columns": (
        "None, or names or positions of columns",
        lambda v: v is None or isinstance(v, Integral | Iterable),
    ),
    "teacher": ("None or a fitted model", lambda v: v is None or hasattr(v, "predict")),
    "max_trees": ("an int >= 1", lambda v: _is_integer(v, 1)),
    "new_classes": ("'error' or 'add'", lambda v: _is_one_of(v, "error", "add")),
}


def check_parameters(parameters: dict[str, Any]) -> None:
    """Raise for the first parameter that has no meaning."""
    for name, (allowed, accepts) in _RULES.items():
        if name in parameters and not accepts(parameters[name]):
            raise ValueError(f"{name} must be {allowed}, got {parameters[name]!r}.")
    check_device(parameters.get("device", "cpu"))
    if parameters.get("rules") is not None:
        as_rules(parameters["rules"])


def uses_trees(model: Any, parameters: dict[str, Any]) -> bool:
    """Resolve ``trees="auto"``."""
    if parameters["trees"] != "auto":
        return bool(parameters["trees"])
    wanted = parameters["rules"] is not None or is_made_of_trees(model)
    return wanted and parameters["kernel"] is None


def check_combination(estimator: Any, model: Any, *arguments: str) -> None:
    """Raise unless the parameters go together, and with these arguments of ``fit``."""
    parameters = estimator.get_params(deep=False)
    for name in ROW_PARAMETERS:
        pair = isinstance(rows := parameters[name], tuple) and len(rows) == 2
        if pair and len(getattr(rows[0], "shape", ())) == 2:
            raise ValueError(
                f"{name} takes the rows alone, with no labels beside them."
            )
    if isinstance(parameters["holdout"], FeatureSubspace):
        raise ValueError(
            "The rows of holdout are counted, and a FeatureSubspace does not hold "
            "them. Set holdout to the rows."
        )
    unwrapped = unwrap(model, targets=False)
    asked = {
        name: type(value := parameters[name]) is not type(p.default)
        or value != p.default
        for name, p in inspect.signature(type(estimator)).parameters.items()
    } | {
        "trees": uses_trees(model, parameters),
        "random": parameters["solver"] == "random",
        "cuda": parameters["device"].startswith("cuda"),
        "labels": parameters.get("preserve") == "labels",
        "new_classes='add'": parameters.get("new_classes") == "add",
        "summary": isinstance(parameters["protect"], FeatureSubspace),
        "transformers": bool(unwrapped.steps) or is_network(unwrapped.last),
        "split": parameters["protect"] is None and "X_val" not in arguments,
    }
    refuse(*arguments, *(name if on else f"no {name}" for name, on in asked.items()))


def check_fit_arguments(
    model: Any, protect: Any, X_val: Any, y_val: Any, sample_weight_val: Any
) -> None:
    """Raise unless the arguments say in one way which rows are new."""
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    if X_val is None and sample_weight_val is not None:
        raise ValueError("sample_weight_val needs X_val and y_val.")
    head = unwrap(model).last
    if wrappers.is_frozen(model):
        wrappers.check_fitted(model)
        if X_val is None and protect is None:
            raise ValueError(
                "A frozen model needs to know which rows to protect. Either call "
                "fit(X_train, y_train, X_val=..., y_val=...), or set "
                "protect=X_train and call fit on the new rows."
            )
    elif protect is not None or is_skorch(head):
        raise ValueError(
            "With protect, or a skorch net, the model is used as it is. Fit it first, "
            "and wrap it in sklearn.frozen.FrozenEstimator."
        )
    elif wrappers.is_fitted(model):
        raise ValueError(
            "The model is already fitted, and would be cloned and fitted again, which "
            "loses its predictions. To patch it as it is, wrap it in "
            "sklearn.frozen.FrozenEstimator. To fit it again, pass clone(model)."
        )


@dataclass(frozen=True, repr=False)
class Omitted:
    """Stands where some rows were, and keeps only their type and shape."""

    description: str

    @classmethod
    def of(cls, rows: Any) -> Self | None:
        """Describe rows, or their summary."""
        if rows is None or isinstance(rows, cls):
            return rows
        if isinstance(rows, FeatureSubspace):
            return cls(repr(rows))
        shape = getattr(rows, "shape", None)
        if shape is None and hasattr(rows, "__len__") and len(rows):
            shape = (count_rows(rows),)
        return cls(f"<{type(rows).__name__} of shape {tuple(shape or ())}>")

    def __repr__(self) -> str:
        return self.description


def without_rows(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return parameters, or an estimator's state, with its rows omitted."""
    return parameters | {name: Omitted.of(parameters[name]) for name in ROW_PARAMETERS}


def is_for_display() -> bool:
    """Tell whether the calling ``get_params`` was called to print an estimator.

    scikit-learn prints an estimator inside a Pipeline or a search without asking its
    ``__repr__``, while ``clone`` needs the very objects. Only the caller tells the two
    apart.
    """
    caller = sys._getframe(2)
    place = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"
    return bool(re.match(r"sklearn\..*(pprint|html)", place))


def check_rows_given(parameters: dict[str, Any]) -> None:
    """Raise if a pickle has left out rows that a fit needs."""
    if lost := [n for n in ROW_PARAMETERS if isinstance(parameters[n], Omitted)]:
        raise ValueError(
            "The pickle of a fitted estimator holds no rows. Give them again before "
            f"you fit: set_params({', '.join(f'{name}=...' for name in lost)})."
        )

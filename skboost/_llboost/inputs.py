"""Checks that turn what users hold into what the heads and solvers take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import check_array, indexable

from skboost._llboost.device import HostArray, check_device, to_host


@dataclass(frozen=True)
class Sample:
    """Rows in the form that the head takes, with any targets and positive weights."""

    X: Any
    y: Any = None
    weights: HostArray | None = None

    def take(self, rows: HostArray) -> Self:
        """Return the given rows."""
        parts = indexable(self.X, self.y, self.weights)
        return type(self)(*(p if p is None else _take(p, rows) for p in parts))

    def weighted_rows(self) -> Self:
        """Drop the rows of weight 0, which are as good as absent."""
        if self.weights is None or self.weights.all():
            return self
        return self.take(np.flatnonzero(self.weights))


def _take(data: Any, rows: HostArray) -> Any:
    if isinstance(data, list | tuple):
        return [data[row] for row in rows]
    return getattr(data, "iloc", data)[rows]


def count_rows(X: Any) -> int:
    """Return the length of an array, a sparse matrix, a table or a list."""
    if isinstance(X, Mapping):  # the named inputs of a net
        X = next(iter(X.values()))
    return X.shape[0] if hasattr(X, "shape") else len(X)


def is_mapped(X: Any) -> bool:
    """Tell whether ``X`` is a matrix of numbers in a file, to be read in blocks."""
    return isinstance(X, np.memmap) and X.ndim == 2 and X.dtype.kind in "biuf"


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


def _is_integer(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and _is_between(value, least - 1, math.inf)


def _is_between(value: Any, low: float, high: float) -> bool:
    """Tell whether ``value`` is a number strictly between the bounds."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    return number and low < float(value) < high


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
        lambda v: (
            _is_one_of(v, "auto", "scale") or (_is_between(v, -1, math.inf) and v >= 0)
        ),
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
}


def check_parameters(parameters: dict[str, Any]) -> None:
    """Raise for the first parameter that has no meaning."""
    for name, (allowed, accepts) in _RULES.items():
        if name in parameters and not accepts(parameters[name]):
            raise ValueError(f"{name} must be {allowed}, got {parameters[name]!r}.")
    check_device(parameters.get("device", "cpu"))

"""Rows are one array or tensor, or a dict of them with a module's named inputs."""

from collections.abc import Callable
from typing import Any, TypeAlias

from skboost._star.hull import Array

Rows: TypeAlias = Array | dict[str, Array]


def each(function: Callable[[Any], Any], X: Any) -> Any:
    """Apply ``function`` to ``X``, or to each of its named inputs."""
    if isinstance(X, dict):
        return {name: function(part) for name, part in X.items()}
    return function(X)


def parts(X: Any) -> list[Any]:
    """Return the arrays that ``X`` consists of."""
    return list(X.values()) if isinstance(X, dict) else [X]


def count(X: Any) -> int:
    """Return the number of rows."""
    return len(parts(X)[0])


def take(X: Any, index: Any) -> Any:
    """Return the rows at ``index``."""
    return each(lambda part: part[index], X)


def row_shape(X: Rows) -> Any:
    """Return the shape of one row."""
    return each(lambda part: part.shape[1:], X)

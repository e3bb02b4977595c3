"""A box's cuts as conditions on the user's own columns, in their values and units.

A row passes the conditions exactly when it lies in the box of the returned model. So
nothing here is inverted or rounded. Each category is sent through the model's real
transformers to see which way it goes, and each numeric boundary is found by bisection.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from skboost._llboost.models.origins import Origin, trace_columns
from skboost._llboost.models.tree import Box, Cut
from skboost._llboost.models.writer import LARGEST_VALUE, TableReader
from skboost._llboost.trees.rules import Condition
from skboost._utils.backend import HostArray
from skboost._utils.containers import column_names, is_table

# A boundary with more digits than this is shortened, if its column holds integers.
MAX_DIGITS = 10


class Wording:
    """Relates the columns of a reader's table to the user's.

    Parameters
    ----------
    steps : sequence of transformers
        What the user's rows pass on their way to the reader.
    reader : TableReader
    samples : array-likes
        Some of the user's rows, for their names and types alone.
    """

    def __init__(
        self, steps: Sequence[Any], reader: TableReader, *samples: Any
    ) -> None:
        self._reader, columns = reader, reader.columns
        given = made = list(columns.names or _numbered(columns.n_columns))
        if steps:
            given, made = _given_names(steps[0], samples[0]), _made_names(steps, made)
        origins = trace_columns(steps, len(given), columns.n_columns)
        self._names, self._origins = list[str](), list[Origin]()
        for j in reader.used.tolist():
            name, origin = made[j], origins[j]
            scaled_codes = origin.is_scaled and j in columns.categories
            if origin.steps is None or (scaled_codes and origin.categories is None):
                # Its name must not pass for that of a column with other values.
                name = f"transformed {name}" if name in given else name
                origin = Origin(origin.sources)
            else:
                name = given[min(origin.sources)]
            self._names.append(name)
            self._origins.append(origin)
        self._integers = set(given).intersection(
            *(_integer_columns(X, given) for X in samples)
        )
        self._codes = cache(self._codes_of_categories)

    def encoded(self) -> list[HostArray]:
        """List for each category that trees read as numbers the columns it fills."""
        groups = defaultdict(list)
        for column in np.flatnonzero(~self._reader.categorical).tolist():
            if self._categories(column) is not None:
                groups[self._names[column]].append(column)
        return [np.array(columns) for columns in groups.values()]

    def conditions(self, boxes: Sequence[Box]) -> list[tuple[Condition, ...]]:
        """Return each box's conditions, with those on one column side by side."""
        boundaries, found = self._boundaries(boxes), []
        for box in boxes:
            by_name = defaultdict(list)
            for cut, right in sorted(box, key=lambda pair: pair[0].column):
                key = self._names[cut.column], id(self._categories(cut.column))
                by_name[key].append((cut, right))
            conditions: list[Condition] = []
            for (name, _), cuts in by_name.items():
                if self._categories(cuts[0][0].column) is None:
                    conditions += self._on_numbers(name, cuts, boundaries)
                else:
                    conditions.append(self._on_categories(name, cuts))
            found.append(tuple(conditions))
        return found

    def _categories(self, column: int) -> tuple[Any, ...] | None:
        """Return the user's values that a column tells apart, or None for numbers."""
        own = self._reader.columns.categories.get(int(self._reader.used[column]))
        return self._origins[column].categories or own

    def _read(self, column: int, values: HostArray) -> HostArray:
        """Return what the returned model's trees see of the user's values."""
        return self._reader.column(column, self._origins[column](values))

    def _on_numbers(
        self, name: str, cuts: list[tuple[Cut, bool]], boundaries: dict[Cut, float]
    ) -> list[Condition]:
        low = max((boundaries[c] for c, right in cuts if right), default=-math.inf)
        high = min((boundaries[c] for c, right in cuts if not right), default=math.inf)
        missing = all(
            cut.goes_right(self._codes(cut.column))[0] == right for cut, right in cuts
        )
        if low >= high:
            return [Condition(name, "is", None, True)]
        conditions = []
        for operator, value in (">", low), ("<=", high):
            if math.isfinite(value):
                if name in self._integers and value != float(f"{value:.{MAX_DIGITS}g}"):
                    value = math.floor(value) + 0.5
                conditions.append(Condition(name, operator, value, missing))
        return conditions or [Condition(name, "is not", None)] * (not missing)

    def _on_categories(self, name: str, cuts: list[tuple[Cut, bool]]) -> Condition:
        categories = self._categories(cuts[0][0].column) or ()
        passes = np.ones(len(categories) + 2, dtype=bool)
        for cut, right in cuts:
            codes = self._codes(cut.column)
            passes &= (cut.goes_right(codes) == right) & (codes != math.inf)
        missing, unknown = passes[:2].tolist()
        values = (categories[k] for k in np.flatnonzero(passes[2:] != unknown))
        listed = tuple(value for value in values if not _is_missing(value))
        if not (listed or unknown):
            return Condition(name, "is", None, True)
        return Condition(name, "not in" if unknown else "in", listed, missing)

    def _codes_of_categories(self, column: int) -> HostArray:
        """Return what trees see of a missing value, an unknown one, and each category.

        A value that the transformers refuse gets infinity.
        """
        if (categories := self._categories(column)) is None:
            return self._read(column, np.array([np.nan]))
        present = [value for value in categories if not _is_missing(value)]
        missing = next(filter(_is_missing, categories), np.nan)
        numbers = all(isinstance(value, int | float) for value in present)
        unknown = 2 * max(map(abs, present), default=0) + 1 if numbers else "\0"
        codes = []
        for values in [missing], [unknown], categories:
            try:
                codes.append(self._read(column, np.array(values, dtype=object)))
            except ValueError:
                codes.append(np.full(len(values), np.inf, self._reader.dtype))
        return np.concatenate(codes)

    def _boundaries(self, boxes: Sequence[Box]) -> dict[Cut, float]:
        """Return for each cut on numbers the largest of the user's that goes left."""
        by_column, boundaries = defaultdict(list), dict[Cut, float]()
        for cut in {cut for box in boxes for cut, _ in box}:
            if self._categories(cut.column) is None:
                by_column[cut.column].append(cut)
        for column, cuts in by_column.items():
            thresholds: HostArray = np.array(
                [cut.threshold for cut in cuts], self._reader.dtype
            )
            found = _largest_at_most(thresholds, partial(self._read, column))
            boundaries |= zip(cuts, found.tolist(), strict=True)
        return boundaries


def _largest_at_most(
    limits: HostArray, rising: Callable[[HostArray], HostArray]
) -> HostArray:
    """Return for each limit the largest float64 at which a function is within it."""

    def floats(ranks: HostArray) -> HostArray:
        # Floats of one sign are in the order of their bits.
        return np.copysign(np.abs(ranks).view(np.float64), ranks)

    high = np.full(len(limits), LARGEST_VALUE).view(np.int64)
    low = -high
    never, always = rising(floats(low)) > limits, rising(floats(high)) <= limits
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        within = rising(floats(middle)) <= limits
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return np.select([never, always], [-np.inf, np.inf], floats(low))


def _is_missing(value: Any) -> bool:
    return value is None or (value == value) not in (True, np.True_)


def _numbered(n_columns: int) -> list[str]:
    return [f"x{j}" for j in range(n_columns)]


def _given_names(first: Any, X: Any) -> list[str]:
    """Name the user's columns, in the order in which the first transformer has them."""
    if (names := getattr(first, "feature_names_in_", column_names(X))) is not None:
        return list(names)
    width = X.shape[1] if len(getattr(X, "shape", ())) == 2 else 1
    return _numbered(getattr(first, "n_features_in_", width))


def _made_names(steps: Sequence[Any], otherwise: list[str]) -> list[str]:
    """Name the last step's columns, if every transformer names those that it makes."""
    with suppress(AttributeError, ValueError):
        names: Any = None
        for step in steps:
            names = step.get_feature_names_out(names)
        return list(map(str, names))
    return otherwise


def _integer_columns(X: Any, names: list[str]) -> list[str]:
    if is_table(X):
        schema = nw.from_native(X, eager_only=True).schema
        return [name for name, kind in schema.items() if kind.is_integer()]
    return names if getattr(getattr(X, "dtype", None), "kind", "") in ("i", "u") else []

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

from skboost._llboost.models.columns import arranged, cells_of, is_category, is_missing
from skboost._llboost.models.origins import Origin, given_names, numbered, trace_columns
from skboost._llboost.models.tree import Box, Cut
from skboost._llboost.models.writer import LARGEST_VALUE, TableReader
from skboost._llboost.trees.rules import Condition
from skboost._utils.backend import HostArray
from skboost._utils.containers import is_table

# A boundary with more digits than this is shortened, if its column holds integers.
MAX_DIGITS = 10


class Wording:
    """Relates the columns of a model's last step to the user's.

    Parameters
    ----------
    steps : sequence of transformers
        What the user's rows pass on their way to the reader.
    reader : TableReader
        Of all the columns.
    samples : array-likes
        Some of the user's rows, for their names and types alone.

    Attributes
    ----------
    given : list of str
        The names of the user's columns.
    names : list of str
        What a rule calls each of the last step's columns.
    """

    def __init__(
        self, steps: Sequence[Any], reader: TableReader, *samples: Any
    ) -> None:
        self.reader, columns = reader, reader.columns
        self.given = given = given_names(
            steps, samples[0] if samples else None, columns
        )
        made = list(columns.names or numbered(columns.n_columns))
        made = _made_names(steps, made) if steps else made
        origins = trace_columns(steps, len(given), columns.n_columns)
        self.names, self._origins = list[str](), list[Origin]()
        for j in reader.used.tolist():
            name, origin = made[j], origins[j]
            scaled_codes = origin.is_scaled and j in columns.categories
            tables = (arranged(X, tuple(given)) for X in samples if is_table(X))
            unnamed = self.reads_codes(j) and any(
                is_category(table, i) for table in tables for i in origin.sources
            )
            if origin.steps is None or (
                (scaled_codes or unnamed) and origin.categories is None
            ):
                # Its name must not pass for that of a column with other values.
                name = f"transformed {name}" if name in given else name
                origin = Origin(origin.sources)
            else:
                name = given[min(origin.sources)]
            self.names.append(name)
            self._origins.append(origin)
        self._integers = set(given).intersection(
            *(_integer_columns(X, given) for X in samples)
        )
        self._samples, self._own_values = samples, cache(self._values_by_text)
        self.codes = cache(self._codes_of_categories)

    def reads_codes(self, column: int) -> bool:
        """Tell whether the model splits categories by position, and lacks their names.

        XGBoost does before version 3.1, as does any model that was fitted on an array.
        """
        columns = self.reader.columns
        return columns.layout.takes_codes and columns.n_own.get(column) == 0

    def is_encoded(self, column: int) -> bool:
        """Tell whether a column is what an encoder has made of some categories."""
        return self._origins[column].categories is not None

    def key(self, column: int) -> Callable[[Any], Any]:
        """Return what makes a category comparable: CatBoost takes 10 for "10"."""
        as_text = self.reader.columns.layout.as_text and not self.is_encoded(column)
        return str if as_text else lambda value: value

    def encoded(self, used: HostArray) -> list[HostArray]:
        """List for each category that is read as numbers its places among ``used``."""
        groups = defaultdict(list)
        for place in np.flatnonzero(~self.reader.categorical[used]).tolist():
            if self.categories(column := used[place]) is not None:
                groups[self.names[column]].append(place)
        return [np.array(columns) for columns in groups.values()]

    def conditions(self, boxes: Sequence[Box]) -> list[tuple[Condition, ...]]:
        """Return each box's conditions, with those on one column side by side."""
        boundaries, found = self._boundaries(boxes), []
        for box in boxes:
            by_name = defaultdict(list)
            for cut, right in sorted(box, key=lambda pair: pair[0].column):
                key = self.names[cut.column], id(self.categories(cut.column))
                by_name[key].append((cut, right))
            conditions: list[Condition] = []
            for (name, _), cuts in by_name.items():
                if self.categories(cuts[0][0].column) is None:
                    conditions += self._on_numbers(name, cuts, boundaries)
                else:
                    conditions.append(self._on_categories(name, cuts))
            found.append(tuple(conditions))
        return found

    def categories(self, column: int) -> tuple[Any, ...] | None:
        """Return the user's values that a column tells apart, or None for numbers."""
        own = self.reader.columns.categories.get(int(self.reader.used[column]))
        return self._origins[column].categories or own

    def read(self, column: int, values: HostArray) -> HostArray:
        """Return what the returned model's trees see of the user's values."""
        return self.reader.column(column, self._origins[column](values))

    def _on_numbers(
        self, name: str, cuts: list[tuple[Cut, bool]], boundaries: dict[Cut, float]
    ) -> list[Condition]:
        low = max((boundaries[c] for c, right in cuts if right), default=-math.inf)
        high = min((boundaries[c] for c, right in cuts if not right), default=math.inf)
        missing = all(
            cut.goes_right(self.codes(cut.column))[0] == right for cut, right in cuts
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
        categories = self.categories(cuts[0][0].column) or ()
        passes = np.ones(len(categories) + 2, dtype=bool)
        for cut, right in cuts:
            codes = self.codes(cut.column)
            passes &= (cut.goes_right(codes) == right) & (codes != math.inf)
        missing, unknown = passes[:2].tolist()
        values = (categories[k] for k in np.flatnonzero(passes[2:] != unknown))
        own = self._own_values(name) if self.key(cuts[0][0].column) is str else {}
        listed = tuple(own.get(v, v) for v in values if not is_missing(v))
        if not (listed or unknown):
            return Condition(name, "is", None, True)
        if unknown and not (listed or missing):
            return Condition(name, "is not", None)
        return Condition(name, "not in" if unknown else "in", listed, missing)

    def _values_by_text(self, name: str) -> dict[str, Any]:
        """Return a column's values in the user's own types, by their text."""
        if name not in self.given:
            return {}
        tables = (arranged(X, tuple(self.given)) for X in self._samples)
        return {str(v): v for t in tables for v in cells_of(t, self.given.index(name))}

    def _codes_of_categories(self, column: int) -> HostArray:
        """Return what trees see of a missing value, an unknown one, and each category.

        A value that the transformers refuse gets infinity.
        """
        if (categories := self.categories(column)) is None:
            return self.read(column, np.array([np.nan]))
        present = [value for value in categories if not is_missing(value)]
        missing = next(filter(is_missing, categories), np.nan)
        numbers = all(isinstance(value, int | float) for value in present)
        unknown = 2 * max(map(abs, present), default=0) + 1 if numbers else "\0"
        codes = []
        for values in [missing], [unknown], categories:
            try:
                codes.append(self.read(column, np.array(values, dtype=object)))
            except ValueError:
                codes.append(np.full(len(values), np.inf, self.reader.dtype))
        return np.concatenate(codes)

    def _boundaries(self, boxes: Sequence[Box]) -> dict[Cut, float]:
        """Return for each cut on numbers the largest of the user's that goes left."""
        by_column, boundaries = defaultdict(list), dict[Cut, float]()
        for cut in {cut for box in boxes for cut, _ in box}:
            if self.categories(cut.column) is None:
                by_column[cut.column].append(cut)
        for column, cuts in by_column.items():
            thresholds: HostArray = np.array(
                [cut.threshold for cut in cuts], self.reader.dtype
            )
            found = _largest_at_most(thresholds, partial(self.read, column))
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

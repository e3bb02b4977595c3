"""A table's cells as numbers, read just as a given model reads them.

Whether a column holds numbers or categories is settled once, in ``fit``, from the
model's ``Layout`` and the user's rows. Kernels and added trees read rows through this,
so that a row gets the same patch in any container and with any types.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skboost._llboost.core.objectives import Layout
from skboost._utils.backend import HostArray, to_host
from skboost._utils.containers import column_names, is_table


@dataclass(frozen=True, repr=False)
class ColumnReader:
    """Reads rows as a model does, whatever types they come in.

    ``categories`` has the values of each column that holds no numbers. The first
    ``n_own`` of them are those that the model holds, in its order.
    """

    layout: Layout
    names: tuple[str, ...] | None
    n_columns: int
    categories: dict[int, tuple[Any, ...]]
    n_own: dict[int, int]

    @classmethod
    def fit(cls, layout: Layout, *samples: Any, most: int | None = None) -> Self:
        """Settle the kinds. Of values that the model lacks, ``most`` are kept."""
        names = next(filter(None, map(column_names, samples)), None)
        if names and layout.names and set(layout.names) <= set(names):
            names = layout.names
        tables = [arranged(X, names) for X in samples]
        own = own_categories(layout, tables)
        words = {j for table in tables for j in _word_columns(layout, table)}
        columns = cls(
            replace(layout, categories=()),
            names,
            tables[0].shape[1],
            {
                j: own.get(j, ())
                for j in sorted({*own, *words, *(layout.categorical or ())})
            },
            {},
        )
        for j, known in columns.categories.items():
            columns.n_own[j] = len(known)
            counts = Counter(v for table in tables for v in columns._values(table, j))
            others = counts.keys() - {None, *known}
            ranked = sorted(others, key=lambda value: (-counts[value], str(value)))
            columns.categories[j] = (*known, *ranked[:most])
        return columns

    @property
    def free(self) -> HostArray:
        """The columns that a correction may read: neither monotone nor ignored."""
        barred = self.layout.monotone + self.layout.ignored
        return np.setdiff1d(np.arange(self.n_columns), barred).astype(int)

    def check_any_free(self) -> None:
        """Raise unless a correction may read some columns, and all those together."""
        free, groups = set(self.free.tolist()), self.layout.interactions
        if not free:
            raise ValueError(
                "The model is monotone in every column that it does not ignore, and a "
                "correction that read any of them would not be. Fit the model again "
                f"with the new rows. {self.layout.hint}"
            )
        if groups and len(free) > 1 and not any(free <= set(each) for each in groups):
            raise ValueError(
                "The model has interaction constraints, and a correction that read all "
                "its columns would break them. Give ignore_columns all columns but "
                "those of one group."
            )

    def __call__(
        self, X: Any, only: Sequence[int] | HostArray | None = None
    ) -> HostArray:
        """Return numbers and indices of categories, with NaN for a missing value."""
        table = arranged(X, self.names)
        if table.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {table.shape[1]} columns, and fit was given {self.n_columns}."
            )
        wanted = np.arange(self.n_columns) if only is None else np.asarray(only, int)
        words = np.isin(wanted, list(self.categories))
        numbers = self._numbers(table, wanted[~words])
        if not math.isnan(self.layout.missing_as):
            numbers[np.isnan(numbers)] = self.layout.missing_as
        if not words.any():
            return numbers
        cells = np.empty((table.shape[0], len(wanted)))
        cells[:, ~words] = numbers
        for place, j in zip(np.flatnonzero(words), wanted[words].tolist(), strict=True):
            cells[:, place] = self.codes(j, self._values(table, j))
        return cells

    def split(self, X: Any) -> tuple[HostArray, HostArray]:
        """Return the free columns' numbers, and their categories with -1 for none."""
        cells = self(X, free := self.free)
        words = np.isin(free, list(self.categories))
        return cells[:, ~words], np.nan_to_num(cells[:, words], nan=-1)

    def codes(self, j: int, values: list[Any]) -> HostArray:
        """Return each value's index among a column's categories: -1 for another one."""
        index = {value: k for k, value in enumerate(self.categories[j])}
        if self.layout.as_text:
            values = [None if is_missing(value) else str(value) for value in values]
        # A library that takes codes reads any other category as missing.
        is_lost = self.layout.takes_codes or self.layout.unknown_is_missing
        other = math.nan if is_lost else -1
        return np.array(
            [index.get(v, math.nan if is_missing(v) else other) for v in values], float
        )

    def _numbers(self, table: Any, wanted: HostArray) -> HostArray:
        layout = self.layout
        if not len(wanted):
            return np.empty((table.shape[0], 0))
        if sparse.issparse(table):
            part = table[:, wanted].tocoo()
            numbers = np.full(part.shape, np.nan if layout.absent_is_missing else 0.0)
            numbers[part.row, part.col] = part.data
        else:
            part = table[:, wanted.tolist()]
            numbers = part if isinstance(part, np.ndarray) else part.to_numpy()
            if numbers.dtype.kind not in "fiub":
                cells = [cells_of(part, k) for k in range(len(wanted))]
                numbers = np.array(cells, dtype=float).T
        precision = np.float32 if layout.float32 else np.float64
        with np.errstate(over="ignore"):
            numbers = numbers.astype(precision)
        numbers[numbers == precision(layout.missing)] = np.nan
        return numbers.astype(np.float64, copy=False)

    def _values(self, table: Any, j: int) -> list[Any]:
        """Return a column's categories, with None for a missing value."""
        layout, own = self.layout, self.categories[j][: self.n_own[j]]
        if sparse.issparse(table) or (layout.takes_codes and not is_category(table, j)):
            numbers = self._numbers(table, np.array([j])).ravel().tolist()
            if not layout.takes_codes:
                return [None if math.isnan(value) else value for value in numbers]
            codes = [int(code) if -1 < code < 2**31 else None for code in numbers]
            by_code: dict[Any, Any] = dict(enumerate(own))
            return list(map(by_code.get, codes)) if own else codes
        values = cells_of(table, j)
        if layout.takes_codes and not own:  # the model goes by the table's own order
            return list(
                map({v: k for k, v in enumerate(_levels(table, j))}.get, values)
            )
        if layout.as_text:
            return [None if value is None else str(value) for value in values]
        return values


def arranged(X: Any, names: tuple[str, ...] | None) -> Any:
    """Return rows as a table in the order of ``names``, a CSR matrix or a 2-D array."""
    if is_table(X):
        table, given = nw.from_native(X, eager_only=True), column_names(X)
        if not names or not given or given == names:
            return table
        if not (missing := [name for name in names if name not in given]):
            return table.select(names)
        if len(given) != len(names):
            raise ValueError(f"X lacks the columns {missing}, which fit was given.")
        return table  # a model that minds other names refuses them itself
    if sparse.issparse(X):
        return sparse.csr_array(X)
    values = np.asarray(to_host(X))
    if values.dtype.kind in "OUS":
        if values.ndim < 2:
            raise ValueError(
                "A correction needs columns, and these rows are text or objects. Make "
                "the steps that turn them into features part of a Pipeline."
            )
        values = np.asarray(X, dtype=object)  # numbers in a list stay numbers
    return values.reshape(len(values), math.prod(values.shape[1:]))


def cells_of(table: Any, j: int) -> list[Any]:
    """Return a column as Python's values, with None for a missing value."""
    if isinstance(table, np.ndarray):
        values = table[:, j].tolist()
    else:
        column = table[:, j]
        pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
        values = [None if null else value for value, null in pairs]
    return [None if is_missing(value) else value for value in values]


def is_missing(value: Any) -> bool:
    """Tell None, NaN and pandas' NA, which does not say whether it equals itself."""
    return value is None or not ((same := value == value) is True or same is np.True_)


def is_category(table: Any, j: int) -> bool:
    """Tell whether a column of arranged rows has a categorical type."""
    is_frame = isinstance(table, nw.DataFrame)
    return is_frame and table[:, j].dtype in (nw.Categorical, nw.Enum)


def own_categories(layout: Layout, tables: list[Any]) -> dict[int, tuple[Any, ...]]:
    """Find the columns of the model's lists of values, which LightGBM does not say."""
    if not layout.categories:
        return {}
    typed = (
        [j for j in range(table.shape[1]) if is_category(table, j)] for table in tables
    )
    for columns in (*typed, layout.categorical or ()):
        if len(columns) == len(layout.categories):
            lists = zip(columns, layout.categories, strict=True)
            return {j: _mended(values, tables, j) for j, values in lists}
    return {}


def _mended(stored: tuple[Any, ...], tables: list[Any], j: int) -> tuple[Any, ...]:
    """Return a table's own categories, if the model's are those, cut in wrong places.

    XGBoost cuts the bytes of pandas' text by counts of characters.
    """
    for table in tables:
        levels = _levels(table, j) if is_category(table, j) else []
        if levels and all(isinstance(level, str) for level in levels):
            text, cuts = (
                "".join(levels).encode(),
                accumulate(map(len, levels), initial=0),
            )
            if stored == tuple(
                text[a:b].decode(errors="replace") for a, b in pairwise(cuts)
            ):
                return tuple(levels)
    return stored


def _levels(table: Any, j: int) -> list[Any]:
    return table[:, j].cat.get_categories().to_list()


def _word_columns(layout: Layout, table: Any) -> list[int]:
    """List the columns whose types or values show that they hold no numbers."""
    if isinstance(table, nw.DataFrame):
        types = table.schema.dtypes()
        suspects = [
            j for j, t in enumerate(types) if not (t.is_numeric() or t == nw.Boolean)
        ]
    else:
        suspects = list(range(table.shape[1])) if table.dtype == object else []
    # A model that lists its categorical columns takes whatever else it can as numbers.
    converts = layout.categorical is not None and not layout.takes_codes

    def holds_words(j: int) -> bool:
        if is_category(table, j) and not converts:
            return True
        cells = cells_of(table, j)
        try:
            np.array(cells, dtype=float)
        except (TypeError, ValueError):
            return True
        return not converts and any(isinstance(cell, str) for cell in cells)

    return list(filter(holds_words, suspects))


def likely_meant(value: Any, known: Sequence[Any]) -> list[Any]:
    """Return the known categories that differ from a value only in case or spaces."""
    plain = str(value).strip().casefold()
    return [each for each in known if str(each).strip().casefold() == plain]

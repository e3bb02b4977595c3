"""The segment of each row, from values as users hold them."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray


def read_segments(by: Any, X: Any) -> list[Any] | None:
    """Return each sample's value: None for a gap, and a tuple for several columns."""
    if by is None:
        return None
    if np.isscalar(by) or (isinstance(by, list) and _are_columns(by, X)):
        names = by if isinstance(by, list) else [by]
        if not _are_columns(names, X):
            raise ValueError(
                f"by={by!r} is not a column of X. Name a column of a DataFrame, or "
                "give a value for each row."
            )
        by = X[names]
    if nw.dependencies.is_into_dataframe(by):
        columns = list(map(_values, nw.from_native(by, eager_only=True).iter_columns()))
    elif nw.dependencies.is_into_series(by):
        columns = [_values(nw.from_native(by, series_only=True))]
    else:
        # As objects, numbers beside text stay numbers. Fine dates would become numbers.
        if isinstance(by, np.ndarray) and by.dtype == "datetime64[ns]":
            by = by.astype("datetime64[us]")
        table = np.array(by.tolist() if hasattr(by, "tolist") else list(by), object)
        columns = [list(map(_plain, c)) for c in table.reshape(len(table), -1).T]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def rows_by_segment(
    segments: list[Any] | None, n_rows: int, samples: tuple[NDArray[Any], int] | None
) -> dict[Any, NDArray[np.intp]]:
    """Return each value's rows, with the values in order where they have one.

    If rows are tokens, ``samples`` has the sample of each, and the number of samples.
    """
    if segments is None:
        return {}
    owners, n_samples = samples or (range(n_rows), n_rows)
    if len(segments) != n_samples:
        raise ValueError(
            f"by has {len(segments):,} values for {n_samples:,} rows. Give one for "
            "each row, or the names of columns of X."
        )
    rows = defaultdict(list)
    for row, sample in enumerate(owners):
        rows[segments[sample]].append(row)
    values = list(rows)
    with suppress(TypeError):
        values = sorted(values, key=lambda value: (value is None, value))
    return {value: np.array(rows[value]) for value in values}


def _are_columns(names: list[Any], X: Any) -> bool:
    if not nw.dependencies.is_into_dataframe(X) or len(names) == len(X) > 1:
        return False
    return all(name in nw.from_native(X).columns for name in names)


def _values(column: Any) -> list[Any]:
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return [None if missing else _plain(value) for value, missing in pairs]


def _plain(value: Any) -> Any:
    """Return None for NaN and its kin, which as keys would each be a segment."""
    same = value == value
    return value if isinstance(same, bool | np.bool_) and same else None

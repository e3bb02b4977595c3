"""Which columns of a table hold numbers and which categories, and its cells as floats.

This is ordinal encoding, as in scikit-learn's ``OrdinalEncoder``, but it finds the
categorical columns by itself, and matches a level across types: "10" is the level 10.
The estimators call it for the default net only, before anything else reads the table.
"""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from skboost._migrations import MigratesOnLoad
from skboost._star.rows import Array, numpy_only, with_nan
from skboost.exceptions import warn

# The code of a level that fit did not see. The others start at 0.
UNSEEN = -1
# Up to so many levels, any strings make fair categories.
FEW_LEVELS = 20
DATES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
DATE_AS_TEXT = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4}")
# No one writes an amount with a leading zero, as a postcode has.
PADDED_CODE = re.compile(r"0\d+")
VECTORIZER = "put skrub's TableVectorizer before the ensemble in a Pipeline"


@dataclass(frozen=True)
class ColumnKinds(MigratesOnLoad):
    """The sorted ``levels`` of each column of categories, and None for one of numbers.

    A column that was ``empty`` in fit is ignored, whatever it holds later. ``names``
    are for error messages.
    """

    levels: list[list[Any] | None]
    empty: Array
    names: list[str] | None

    @classmethod
    def find(cls, given: Any, X: Array) -> Self:
        """Take for categories the columns with strings, and those declared so.

        ``given`` is the user's own X, and ``X`` is the same as an array.
        """
        X = X.reshape(len(X), -1)
        names, declared = None, [False] * X.shape[1]
        if hasattr(given, "iloc"):
            names = [*map(str, given.columns)]
            declared = [dtype.name == "category" for dtype in given.dtypes]
        elif nw.dependencies.is_into_dataframe(given):
            schema = nw.from_native(given).schema
            names = schema.names()
            declared = [dtype in (nw.Categorical, nw.Enum) for dtype in schema.dtypes()]
            for index, dtype in enumerate(schema.dtypes()):
                if dtype.is_temporal():  # as an array, they may have become numbers
                    raise _dates_error(_name(index, names), dtype)
        if X.dtype.kind in "mM":
            raise _dates_error("X", X.dtype)
        if X.dtype.kind not in "OU":
            return cls([None] * X.shape[1], (X != X).all(axis=0), names)
        levels, empty = [], []
        for index, column in enumerate(X.T):
            column = with_nan(column)
            cells = column[column == column].tolist()  # NaN does not equal itself
            levels.append(_find_levels(cells, _name(index, names), declared[index]))
            empty.append(not cells)
        return cls(levels, np.array(empty), names)

    @property
    def mask(self) -> Array:
        """Which columns hold categories, in the shape (n_columns,)."""
        return np.array([levels is not None for levels in self.levels])

    @numpy_only
    def apply(self, X: Array) -> Array:
        """Return (n_rows, n_columns) floats: numbers, levels' codes, NaN if missing."""
        X = X.reshape(len(X), -1)
        if X.dtype.kind in "OU" or self.mask.any() or self.empty.any():
            X = np.column_stack([self._read(*column) for column in enumerate(X.T)])
        if X.dtype == np.float64 and not np.isinf(X).any():
            return X  # as check_array would, but in far less time
        return check_array(
            X, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X"
        )

    def _read(self, index: int, column: Array) -> Array:
        if self.empty[index]:
            return np.full(len(column), np.nan)
        if self.levels[index] is None:
            return _as_floats(column, _name(index, self.names))
        exact, by_number = self._codes[index]
        # Most cells equal a level as they stand. The others become NaN, at first.
        codes = np.fromiter(map(exact.get, column), np.float64, len(column))
        if (others := np.isnan(codes)).any():
            codes[others] = [
                _other_code(c, by_number) for c in with_nan(column[others])
            ]
        return codes

    @cached_property
    def _codes(self) -> list[tuple[dict[Any, int], dict[Any, int]]]:
        """Each column's codes by level, and by the number that a level spells."""
        codes = []
        for levels in self.levels:
            exact = {level: code for code, level in enumerate(levels or ())}
            by_number: dict[Any, int] = {}
            for level, code in exact.items():
                if (number := _as_number(level)) is not None:
                    # 1 cannot tell "1" from "01".
                    by_number[number] = UNSEEN if number in by_number else code
            codes.append((exact, by_number))
        return codes


def _find_levels(cells: list[Any], name: str, declared: bool) -> list[Any] | None:
    """Return the sorted levels of the cells that are there, or None for numbers."""
    examples = {type(cell): cell for cell in reversed(cells)}.values()
    strings = [cell for cell in examples if isinstance(cell, str)]
    others = [cell for cell in examples if not isinstance(cell, str)]
    # Taking such a column for categories would let one "n/a" spoil its numbers.
    if strings and others:
        raise TypeError(
            f"{name} mixes strings, such as {strings[0]!r}, with values such as "
            f"{others[-1]!r}. Make it all strings, or all numbers with NaN for what is "
            "missing."
        )
    if not cells or not (strings or declared):
        if dates := [cell for cell in others if isinstance(cell, DATES)]:
            raise _dates_error(name, type(dates[0]).__name__)
        return None
    levels = sorted(set(cells))
    if len(levels) > FEW_LEVELS:
        _check_levels(levels, len(cells), name, declared)
    return levels


def _check_levels(levels: list[Any], n_cells: int, name: str, declared: bool) -> None:
    """Refuse numbers and dates as strings, and warn of ids and text.

    As categories, the first two would lose their order, and any new value would be
    unseen. Ids and text only teach little.
    """
    example = f"such as {str(levels[len(levels) // 2])[:40]!r}"
    keep = "If they are categories, give the column a categorical dtype."
    if not declared and not any(map(PADDED_CODE.fullmatch, levels)):
        if np.mean([_as_number(level) is not None for level in levels]) > 0.9:
            raise TypeError(
                f"{name} holds numbers as strings, {example}. Convert them to numbers, "
                f"with NaN for what is missing. {keep}"
            )
        if np.mean([bool(DATE_AS_TEXT.match(level)) for level in levels]) > 0.9:
            raise _dates_error(name, f"as strings, {example}", f" {keep}")
    if len(levels) > n_cells / 2:
        warn(
            f"{name} has {len(levels)} different values in {n_cells} rows, {example}, "
            "which are taken for categories and teach little. If they are ids, drop "
            f"the column. If they are text, {VECTORIZER}."
        )


def _other_code(cell: Any, by_number: dict[Any, int]) -> float:
    """Return the code of a cell that equals no level as it stands."""
    return np.nan if cell != cell else by_number.get(_as_number(cell), UNSEEN)


def _as_number(cell: Any) -> Any:
    """Return the number or truth value that ``read_csv`` would make of it, or None."""
    if not isinstance(cell, str):
        return cell
    for kind in (int, float):  # a float would round a long code
        with suppress(ValueError):
            return None if "_" in cell else kind(cell)
    return {"true": True, "false": False}.get(cell.lower())


def _as_floats(column: Array, name: str) -> Array:
    with suppress(TypeError, ValueError):  # only pandas' NA needs the slow way
        return column.astype(np.float64)
    try:
        return with_nan(column).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{name} is taken for numbers, but: {error}. Make it numbers, or make it "
            "strings both in fit and afterwards."
        ) from error


def _name(index: int, names: list[str] | None) -> str:
    return f"Column {index} of X" + (f" ({names[index]!r})" if names else "")


def _dates_error(name: str, kind: Any, otherwise: str = "") -> TypeError:
    return TypeError(
        f"{name} holds dates or times ({kind}). Turn them into numbers, or "
        f"{VECTORIZER}.{otherwise}"
    )

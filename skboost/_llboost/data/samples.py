"""Rows as the user holds them, with all that runs along them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import indexable

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import stack_rows


@dataclass(frozen=True)
class Sample:
    """Rows in the form that the model takes. All but ``X`` are arrays, or None.

    ``must_fix`` rows have to come out right, and are no evidence. ``stay_right`` rows
    have to as well, and are. ``positions`` are the rows' places in the user's input.
    """

    X: Any
    y: Any = None
    weights: HostArray | None = None
    groups: HostArray | None = None
    must_fix: HostArray | None = None
    stay_right: HostArray | None = None
    positions: HostArray | None = None

    def __len__(self) -> int:
        return count_rows(self.X)

    @property
    def row_weights(self) -> HostArray:
        """The weights, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def marks(self, name: str) -> HostArray:
        """Return the mask of that name, which is all false if there is none."""
        mask = getattr(self, name)
        return np.zeros(len(self), dtype=bool) if mask is None else mask

    def where(self, mask: HostArray) -> Self:
        """Return the rows that ``mask`` marks."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        parts = {f.name: getattr(self, f.name) for f in fields(self)}
        taken = {k: v if v is None else take_rows(v, rows) for k, v in parts.items()}
        return replace(type(self)(**taken), positions=self.places(rows))

    def places(self, rows: HostArray) -> HostArray:
        """Return where these rows stood in the user's input."""
        return rows if self.positions is None else self.positions[rows]

    def present(self) -> Self:
        """Drop the rows of weight 0, which are as good as absent."""
        return self.where((self.row_weights > 0) | self.marks("must_fix"))


def count_rows(X: Any) -> int:
    """Return the length of an array, a sparse matrix, a table or a list."""
    if isinstance(X, Mapping):  # the named inputs of a net
        X = next(iter(X.values()))
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Any, rows: HostArray) -> Any:
    """Return some rows, in the container that they came in."""
    if isinstance(X, np.ndarray):
        return X[rows]
    if isinstance(X, Mapping):
        return {name: take_rows(part, rows) for name, part in X.items()}
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if _is_labelled(X):
        return nw.from_native(X, allow_series=True)[rows].to_native()
    return indexable(X)[0][rows]


def join_rows(parts: Sequence[Any]) -> Any:
    """Put batches of rows end to end."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {name: join_rows([part[name] for part in parts]) for name in first}
    if isinstance(first, list | tuple):
        return [row for part in parts for row in part]
    if any(map(sparse.issparse, parts)):
        return stack_rows(*parts)
    if all(map(nw.dependencies.is_into_dataframe, parts)):
        if nw.dependencies.is_pandas_dataframe(first):
            return _join_pandas(parts)
        return _join_tables([nw.from_native(part, eager_only=True) for part in parts])
    return np.concatenate(parts)


def _join_pandas(parts: Sequence[Any]) -> Any:
    """Keep a column categorical, which pandas does only if the categories are equal."""
    pandas = nw.dependencies.get_pandas()
    joined = pandas.concat(parts)
    for name in joined.columns:
        typed = [p[name].cat for p in parts if p[name].dtype.name == "category"]
        if typed and joined[name].dtype.name != "category":
            listed = [value for each in typed for value in each.categories]
            values = dict.fromkeys([*listed, *joined[name].dropna()])
            joined[name] = pandas.Categorical(
                joined[name], list(values), typed[0].ordered
            )
    return joined


def _join_tables(tables: list[Any]) -> Any:
    """Join tables whose library wants each column to have one type."""
    for name in tables[0].columns:
        types = [table.schema[name] for table in tables]
        if all(each == types[0] for each in types):
            continue
        common = nw.col(name).cast(nw.Float64)
        if any(each in (nw.Categorical, nw.Enum) for each in types):
            common = nw.col(name).cast(nw.String).cast(nw.Categorical)
        elif any(each == nw.String for each in types):
            common = nw.col(name).cast(nw.String)
        tables = [table.with_columns(common) for table in tables]
    return nw.concat(tables).to_native()


def _is_labelled(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X) or nw.dependencies.is_into_series(X)

"""Rows in the containers that users hold: arrays, tables, sparse matrices and lists.

These functions count, take and join rows without changing the container, because a
user's model may insist on its own. Tables of any library are read through narwhals.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import indexable

from skboost._utils.backend import HostArray

# What check_array makes of features.
FEATURE_FORMAT: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
}


def count_rows(X: Any) -> int:
    """Return the length of an array, a sparse matrix, a table or a list."""
    if is_named(X):
        X = next(iter(X.values()))
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Any, rows: HostArray) -> Any:
    """Return some rows, in the container that they came in."""
    if isinstance(X, np.ndarray):
        return X[rows]
    if is_named(X):
        return {name: take_rows(part, rows) for name, part in X.items()}
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if is_table(X) or nw.dependencies.is_into_series(X):
        return nw.from_native(X, allow_series=True)[rows].to_native()
    return indexable(X)[0][rows]


def join_rows(parts: Sequence[Any]) -> Any:
    """Put batches of rows end to end."""
    first = parts[0]
    if is_named(first):
        return {name: join_rows([part[name] for part in parts]) for name in first}
    if isinstance(first, list | tuple):
        return [row for part in parts for row in part]
    if any(map(sparse.issparse, parts)):
        return stack_rows(*parts)
    if all(map(is_table, parts)):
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
            values = list(dict.fromkeys([*listed, *joined[name].dropna()]))
            joined[name] = pandas.Categorical(joined[name], values, typed[0].ordered)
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


def evenly_spaced(n_rows: int, most: int) -> HostArray:
    """Return the positions of all rows, or of ``most`` from the first to the last."""
    return np.linspace(0, n_rows - 1, min(n_rows, most)).astype(int)


def every_nth(n_rows: int, most: int) -> slice:
    """Return a slice of at most so many rows from all over, which makes no copy."""
    return slice(None, None, -(-n_rows // most))


def is_skorch(model: Any) -> bool:
    """Tell whether ``model`` is a skorch net, without importing skorch."""
    skorch = sys.modules.get("skorch")
    return skorch is not None and isinstance(model, skorch.NeuralNet)


def as_net_input(model: Any, X: Any) -> Any:
    """Give a fitted skorch net floats of its own precision; leave all else alone."""
    if not is_skorch(model) or isinstance(X, dict):
        return X
    rows = np.asarray(X) if isinstance(X, list) or is_table(X) else X
    if not isinstance(rows, np.ndarray) or rows.dtype.kind != "f":
        return rows
    import torch

    dtype = next(model.module_.parameters()).dtype
    return torch.tensor(np.ascontiguousarray(rows), dtype=dtype)


def ask(model: Any, method: str, X: Any) -> HostArray:
    """Call a method of any model on the user's rows."""
    return np.asarray(getattr(model, method)(as_net_input(model, X)))


def is_table(X: Any) -> bool:
    """Tell whether ``X`` is a table of pandas, polars, Arrow or their like."""
    return not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X)


def column_names(X: Any) -> tuple[str, ...] | None:
    """Return the names of a table's columns, if they are all strings."""
    names = tuple(nw.from_native(X).columns) if is_table(X) else ()
    return names if names and all(isinstance(name, str) for name in names) else None


def is_named(X: Any) -> bool:
    """Tell whether ``X`` holds a net's named inputs. A DOK matrix is a dict too."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def as_dense(matrix: Any) -> Any:
    """Return a sparse matrix as an array, and anything else as it is."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def precision_of(dtype: Any) -> float:
    """Return the relative rounding of a type, once in ``FEATURE_FORMAT``."""
    return float(np.finfo(np.float32 if dtype == np.float32 else np.float64).eps)


def count_entries(matrix: Any) -> int:
    """Count the entries that a dense or sparse matrix stores."""
    return matrix.nnz if sparse.issparse(matrix) else math.prod(matrix.shape)


def as_float64(matrix: Any) -> Any:
    """Return a dense or sparse matrix in float64, with the operators of an array."""
    kind = sparse.csr_array if sparse.issparse(matrix) else np.asarray
    return kind(matrix, dtype=np.float64)


def stack_rows(*parts: Any) -> Any:
    """Stack host matrices, as a sparse one if any is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    return np.vstack(parts) if len(parts) > 1 else parts[0]


def column_range(matrix: Any) -> tuple[HostArray, HostArray]:
    """Return each column's least and greatest entry."""
    low, high = as_dense(matrix.min(axis=0)), as_dense(matrix.max(axis=0))
    return np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)

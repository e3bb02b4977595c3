"""From the containers that users hold to NumPy arrays, and helpers on their rows.

Inside Star, X is one array whose first axis runs over the rows. For a user's module
with named inputs it is a dict of such arrays. Every other module of Star uses these
helpers, so that none has to tell the two apart.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn import config_context
from sklearn.utils import check_array, check_consistent_length, gen_batches

Array: TypeAlias = NDArray[Any]
RowArrays: TypeAlias = Array | dict[str, Array]

# With dispatch on, scikit-learn's checks would hand back tensors.
numpy_only = config_context(array_api_dispatch=False)


def map_parts(function: Callable[[Any], Any], X: Any) -> Any:
    """Apply ``function`` to ``X``, or to each of its named inputs."""
    if isinstance(X, dict):
        return {name: function(part) for name, part in X.items()}
    return function(X)


def parts(X: Any) -> list[Any]:
    """Return the arrays that ``X`` consists of."""
    return list(X.values()) if isinstance(X, dict) else [X]


def take_rows(X: Any, index: Any) -> Any:
    """Return the rows at ``index``."""
    return map_parts(lambda part: part[index], X)


def row_shape(X: RowArrays) -> Any:
    """Return the shape of one row, or a dict of shapes for named inputs."""
    return map_parts(lambda part: part.shape[1:], X)


def number_distinct(*arrays: Array) -> Array:
    """Give equal rows one number from 0 up, whatever the order of the rows.

    The arrays have the shapes (n_rows, ...), and the result has the shape (n_rows,).
    """
    table = np.hstack([array.reshape(len(array), -1) for array in arrays])
    if table.dtype.kind == "f":
        table[np.isnan(table)] = np.inf  # NaN would not equal itself
    return np.unique(table, axis=0, return_inverse=True)[1].ravel()


def is_named(X: Any) -> bool:
    """Tell whether ``X`` holds named inputs. A DOK sparse matrix is a dict too."""
    return isinstance(X, Mapping) and not issparse(X)


@numpy_only
def as_rows(X: Any) -> RowArrays:
    """Return the user's ``X`` as arrays, whose cells may be strings or missing."""
    loading = sys.modules.get("torch.utils.data")
    if loading and isinstance(X, loading.DataLoader | loading.Dataset):
        raise TypeError(
            f"X is a {type(X).__name__}, but Star ensembles take rows in memory. Pass "
            "X and y as arrays or tensors, such as fit(*dataset.tensors), or X as a "
            "dict of them. The net's batch_size sets the batches."
        )
    if not is_named(X):
        return _as_array(X, ensure_2d=True)
    if not X:
        raise ValueError("X is an empty dict. Give it the module's named inputs.")
    named = {name: _as_array(part, ensure_2d=False) for name, part in X.items()}
    check_consistent_length(*named.values())
    return named


def _as_array(X: Any, *, ensure_2d: bool) -> Array:
    # Left alone, NumPy would turn the numbers beside a string into strings. For one row
    # of a DataFrame, check_array would also take as long as the whole prediction.
    if hasattr(X, "iloc") and X.ndim == 2 and X.size:
        dtypes = list(X.dtypes)
        if any(dtype.kind not in "biuf" for dtype in dtypes):
            return X.to_numpy(dtype=object)
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return X.to_numpy(dtype=np.result_type(*dtypes))
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)
    return check_array(
        X,
        dtype=None,
        ensure_all_finite=False,
        ensure_2d=ensure_2d,
        allow_nd=True,
        input_name="X",
    )


@numpy_only
def as_numbers(X: Array) -> Array:
    """Return the finite numbers that a user's own net takes, in the shape of ``X``."""
    if X.dtype.kind in "OU":
        try:
            X = with_nan(X).astype(np.float64)
        except ValueError as error:
            raise ValueError(
                f"X must be numbers for this net: {error}. Encode its categories "
                "first, or fit the default net, which takes them as they are."
            ) from error
    return check_array(X, ensure_2d=False, allow_nd=True, input_name="X")


def with_nan(X: Array) -> Array:
    """Return a copy as objects, in which None and pandas' NA have become NaN."""
    X = X.astype(object)
    missing = [type(value).__name__ in ("NoneType", "NAType") for value in X.flat]
    X[np.reshape(missing, X.shape)] = np.nan
    return X


@numpy_only
def as_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return the checked ``sample_weight``, of the shape (n_rows,)."""
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if not weight.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
    return as_vector(weight, n_rows, "sample_weight")


def as_vector(values: Any, n_rows: int, name: str) -> Array:
    """Return a vector or a column of ``n_rows`` values in the shape (n_rows,)."""
    values = np.asarray(values)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has the shape {values.shape}. Give one value for each of the "
            f"{n_rows} rows."
        )
    return values.ravel()


def in_blocks(function: Callable[[Any], Array], X: Any, size: int | None) -> Array:
    """Return ``function(X)``, computed on ``size`` of the user's rows at a time.

    ``function`` returns the shape (n_rows, ...). With no ``size`` it gets X whole.
    """
    if size is None:
        return function(X)
    # Tables are sliced as they are: as an array, one with strings takes far more room.
    if not (isinstance(X, list) or hasattr(X, "columns")):
        X = as_rows(X)
    if len(X) <= size:
        return function(X)
    for block in gen_batches(len(X), size):
        values = function(getattr(X, "iloc", X)[block])
        if not block.start:
            result = np.empty((len(X), *values.shape[1:]))
        result[block] = values
    return result

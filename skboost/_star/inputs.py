"""From what the user holds to checked NumPy arrays."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import config_context
from sklearn.utils import check_array, check_consistent_length, gen_batches

from skboost._star.hull import Array
from skboost._star.rows import Rows

# With dispatch on, scikit-learn's checks would hand back tensors.
numpy_only = config_context(array_api_dispatch=False)


def is_named(X: Any) -> bool:
    """Tell whether ``X`` holds named inputs. A DOK sparse matrix is a dict too."""
    return isinstance(X, Mapping) and not issparse(X)


@numpy_only
def as_rows(X: Any) -> Rows:
    """Return ``X`` as arrays, whose cells may still be strings or missing."""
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
    # Left alone, NumPy would turn the numbers beside a string into strings.
    if hasattr(X, "iloc") and X.ndim == 2:
        if any(dtype.kind not in "biuf" for dtype in X.dtypes):
            X = X.to_numpy(dtype=object)
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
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
    """Return the finite numbers that a user's own net takes."""
    if X.dtype.kind in "OU":
        try:
            X = with_nan(X).astype(np.float64)
        except ValueError as error:
            raise ValueError(
                f"X must be numbers for this net: {error}. Encode its categories "
                "first, or fit the default net, which takes them as they are."
            ) from error
    return check_array(X, ensure_2d=False, allow_nd=True, input_name="X")


@numpy_only
def as_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return one weight for each row."""
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    weight = one_for_each_row(weight, n_rows, "sample_weight")
    if not weight.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
    return weight


def one_for_each_row(values: Any, n_rows: int, name: str) -> Array:
    """Return a vector or a column of ``n_rows`` values as a vector."""
    values = np.asarray(values)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has the shape {values.shape}. Give one value for each of the "
            f"{n_rows} rows."
        )
    return values.ravel()


def in_blocks(function: Callable[[Any], Array], X: Any, size: int | None) -> Array:
    """Return ``function(X)``, computed on ``size`` of the user's rows at a time."""
    if size is None:
        return function(X)
    # Tables are cut as they are: as an array, one with strings takes far more room.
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


def with_nan(X: Array) -> Array:
    """Return a copy as objects, in which None and pandas' NA have become NaN."""
    X = X.astype(object)
    missing = [type(value).__name__ in ("NoneType", "NAType") for value in X.flat]
    X[np.reshape(missing, X.shape)] = np.nan
    return X


def __getattr__(name: str) -> Any:
    if name != "Categories":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from skboost._star.columns import Columns  # as released pickles name it

    return Columns

"""From what the user holds to checked NumPy arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import config_context
from sklearn.preprocessing import OrdinalEncoder
from sklearn.utils import check_array, check_consistent_length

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
    from torch.utils.data import DataLoader, Dataset

    if isinstance(X, DataLoader | Dataset):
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
            X = _with_nan(X).astype(np.float64)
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


@dataclass(frozen=True)
class Categories:
    """Which columns of a table hold categories, and the numbers that stand for them."""

    mask: Array
    encoder: OrdinalEncoder | None

    @classmethod
    @numpy_only
    def find(cls, given: Any, X: Array) -> "Categories":
        """Take the columns with strings, and those that ``given`` declares."""
        X = X.reshape(len(X), -1)
        mask = np.zeros(X.shape[1], dtype=bool)
        if X.dtype.kind in "OU":
            X = _with_nan(X)
            mask[:] = [_holds_strings(*column) for column in enumerate(X.T)]
            if hasattr(given, "iloc"):
                mask |= [dtype.name == "category" for dtype in given.dtypes]
        if not mask.any():
            return cls(mask, None)
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        return cls(mask, encoder.fit(X[:, mask]))

    @numpy_only
    def apply(self, X: Array) -> Array:
        """Return a table of floats, with NaN for what is missing."""
        X = X.reshape(len(X), -1)
        if X.dtype.kind in "OU" or self.encoder is not None:
            X = _with_nan(X)
            if self.encoder is not None:
                X[:, self.mask] = self.encoder.transform(X[:, self.mask])
            X = np.column_stack([_as_floats(*column) for column in enumerate(X.T)])
        return check_array(
            X, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X"
        )


def _with_nan(X: Array) -> Array:
    """Return a copy as objects, in which None and pandas' NA have become NaN."""
    X = X.astype(object)
    missing = [type(value).__name__ in ("NoneType", "NAType") for value in X.flat]
    X[np.reshape(missing, X.shape)] = np.nan
    return X


def _holds_strings(position: int, column: Array) -> bool:
    strings = np.array([isinstance(value, str) for value in column])
    if not strings.any():
        return False
    # Taking such a column for categories would let one "n/a" spoil its numbers.
    others = column[~strings & (column == column)]  # NaN does not equal itself
    if len(others):
        raise TypeError(
            f"Column {position} of X mixes strings, such as {column[strings][0]!r}, "
            f"with values such as {others[0]!r}. Make it all strings, or all numbers "
            "with NaN for what is missing."
        )
    return True


def _as_floats(position: int, column: Array) -> Array:
    try:
        return column.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"Column {position} of X is taken for numbers, but: {error}. Make it "
            "numbers, or make it strings both in fit and afterwards."
        ) from error

"""The warning and the error that are particular to skboost."""

from numpy import asarray, intp
from numpy.typing import ArrayLike

__all__ = ["ConflictError", "HeadKeptWarning"]


class HeadKeptWarning(UserWarning):
    """A fit left the head as it was. The message says why, and what to try.

    The estimator's ``status_`` names the cause.
    """


class ConflictError(ValueError):
    """No model fixes the rows of ``must_fix`` and keeps the other promises too.

    Parameters
    ----------
    message : str
        The cause, and the ways out.
    rows, protected_rows : array-like of int, default=()
        The positions of a small set of new rows and of protected rows that clash.
        They are stored as arrays, under the same names.
    """

    def __init__(
        self, message: str, rows: ArrayLike = (), protected_rows: ArrayLike = ()
    ) -> None:
        super().__init__(message)
        self.rows = asarray(rows, dtype=intp)
        self.protected_rows = asarray(protected_rows, dtype=intp)

"""The warning and the error that are particular to skboost."""

import sys
import warnings
from types import FrameType

from numpy import asarray, intp
from numpy.typing import ArrayLike

__all__ = ["ConflictError", "HeadKeptWarning"]

# The libraries that stand between a user's call and ours.
_LIBRARIES = {"skboost", "sklearn", "joblib", "contextlib"}


class HeadKeptWarning(UserWarning):
    """A fit left the model as it was. The message says why, and what to try.

    The estimator still predicts, as the model did. Its ``status_`` names the cause:

    "no_direction"
        Every change that could help the new rows would move a protected output.
    "weak_evidence"
        No gain on held-out new rows stands out from its standard error, or there are
        fewer than five independent new rows.
    "no_gain"
        No patch scores better than the model on the new rows, or the rows of
        ``must_fix`` are right already.
    "rounding"
        A patch was found, but would break the guarantee in the model's own precision.
    "change_rate"
        Every patch that gains changes more unseen rows than ``max_change_rate`` allows.

    With ``gamma=0`` the status is "zero_gamma", and there is no warning.
    """


class ConflictError(ValueError):
    """No model fixes the rows of ``must_fix`` and keeps the guarantee too.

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


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first caller outside skboost and scikit-learn, however deep."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

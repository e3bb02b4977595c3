"""Warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType

# The libraries that stand between a user's call and ours.
_LIBRARIES = {"skboost", "sklearn", "joblib", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first caller outside skboost and scikit-learn, however deep."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

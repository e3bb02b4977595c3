"""The paths that pickles of format 1 name."""

from skboost._llboost.heads.linear.models import (
    LinearClassifier,
    LinearRegressor,
    logistic_link,
)

__all__ = ["LinearClassifier", "LinearRegressor", "logistic_link"]

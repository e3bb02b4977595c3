"""Models that end in an affine map. Pickles of format 2 name these here."""

from skboost._llboost.heads.linear.models import (
    LinearClassifier,
    LinearLabels,
    LinearRegressor,
    logistic_link,
)

__all__ = ["LinearClassifier", "LinearLabels", "LinearRegressor", "logistic_link"]

"""Improve a trained linear head without changing its training predictions."""

from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear import make_head

__version__ = "0.1.0"

__all__ = ["LLBoostClassifier", "LLBoostRegressor", "make_head"]

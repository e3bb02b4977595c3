"""What changes from one fitted model to another, on some rows."""

from skboost._changes.compare import compare_models
from skboost._changes.report import ChangeReport  # where released pickles look for it

__all__ = ["ChangeReport", "compare_models"]

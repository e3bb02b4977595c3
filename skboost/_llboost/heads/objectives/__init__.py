"""What a fitted model was trained for: one reader a library, and one plain record.

A reader asks the fitted model, for a model that was loaded from a file has lost the
arguments of its constructor. None of them imports its library.
"""

from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.heads.objectives import catboost, lightgbm, sklearn, xgboost
from skboost._llboost.heads.objectives.record import Layout, Objective

__all__ = ["Layout", "Objective", "check_table", "library_of", "raw_scores", "read"]

_READERS = {"xgboost": xgboost, "lightgbm": lightgbm, "catboost": catboost}


def library_of(model: Any) -> str:
    """Name the boosting library that a model or its ``booster_`` is from, if any."""
    for each in (model, getattr(model, "__dict__", {}).get("booster_")):
        for kind in type(each).__mro__:
            if (name := kind.__module__.partition(".")[0]) in _READERS:
                return name
    return ""


def read(model: Any) -> Objective:
    """Read a fitted last step, or a native ``Booster`` of XGBoost or LightGBM."""
    if library := library_of(model):
        return _READERS[library].read(model)
    return sklearn.read(model, read)


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Check a table's names for a booster, and count its categorical columns."""
    return _READERS[library_of(model)].check_table(model, names)


def raw_scores(model: Any, X: Any) -> HostArray:
    """Return the sums of a boosting library's model: (n_rows, n_outputs)."""
    scores = np.asarray(_READERS[library_of(model)].raw_scores(model, X), np.float64)
    return scores.reshape(len(scores), -1)

"""Which library a model is from, and so which file reads and writes it.

To support another library, write its file and list it here.
"""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import logit
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

from skboost._llboost.core.objectives import Objective
from skboost._llboost.models import catboost, lightgbm, sklearn, xgboost
from skboost._llboost.models.catboost_trees import CatBoostWriter
from skboost._llboost.models.columns import arranged, own_categories
from skboost._llboost.models.hist_boosting import HistBoostingWriter
from skboost._llboost.models.lightgbm import LightGBMWriter
from skboost._llboost.models.sklearn import TREES, TREES_BY_DEFAULT, StagesWriter
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.models.writer import Writer
from skboost._llboost.models.xgboost import XGBoostWriter
from skboost._utils.backend import HostArray
from skboost._utils.containers import column_names, is_table

_READERS = {"xgboost": xgboost, "lightgbm": lightgbm, "catboost": catboost}

MAX_SHOWN = 3


def library_of(model: Any) -> str:
    """Name the boosting library that a model or its ``booster_`` is from, if any."""
    for each in (model, getattr(model, "__dict__", {}).get("booster_")):
        for kind in type(each).__mro__:
            if (name := kind.__module__.partition(".")[0]) in _READERS:
                return name
    return ""


def read_objective(model: Any) -> Objective:
    """Read a fitted last step, or a native ``Booster`` of XGBoost or LightGBM."""
    if library := library_of(model):
        objective = _READERS[library].read(model)
        if (share := vars(model).get("threshold")) and "booster_" in vars(
            model
        ):  # ours
            return replace(objective, threshold=float(logit(share)) / objective.scale)
        return objective
    return sklearn.read(model, read_objective)


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Check a table's names for a booster, and count its categorical columns."""
    return _READERS[library_of(model)].check_table(model, names)


def library_scores(model: Any, X: Any) -> HostArray:
    """Return the sums of a boosting library's model: (n_rows, n_outputs)."""
    scores = np.asarray(_READERS[library_of(model)].raw_scores(model, X), np.float64)
    return scores.reshape(len(scores), -1)


def is_made_of_trees(model: Any) -> bool:
    """Tell whether trees give the outputs of a model, which need not be fitted."""
    last = unwrap(model).original
    if library := library_of(last):
        return library != "xgboost" or not xgboost.is_linear(last)
    if isinstance(last, TREES):
        return True
    if (inner := getattr(last, "estimator", None)) is not None:
        return is_made_of_trees(inner)
    members = (each for _, each in getattr(last, "estimators", ()) if each != "drop")
    return isinstance(last, TREES_BY_DEFAULT) or any(map(is_made_of_trees, members))


def writer_for(last: Any) -> type[Writer]:
    """Return the writer that keeps the model's kind, if there is one."""
    library = library_of(last)
    if library == "xgboost" and not xgboost.is_linear(last):
        return XGBoostWriter
    if library == "lightgbm":
        return LightGBMWriter
    if library_of(own := getattr(last, "uncorrected", last)) == "catboost":
        # Without a column of numbers, a box would have little but the text to read.
        text, words = own.get_text_feature_indices(), own.get_cat_feature_indices()
        if not text or len(text + words) < len(own.feature_names_):
            return CatBoostWriter
    if isinstance(last, GradientBoostingRegressor | GradientBoostingClassifier):
        return StagesWriter
    return HistBoostingWriter if isinstance(last, sklearn.BINNED) else Writer


def as_booster_takes(model: Any, X: Any, *, thorough: bool = False) -> Any:
    """Return a table with the category types that XGBoost or LightGBM insist on.

    So columns of text, as ``read_csv`` gives them, work if the model has stored its
    categories. Reading those is slow, so unless ``thorough`` a table whose types look
    right is passed on unchecked. So are any other rows, and those of any other model.
    """
    library = library_of(model)
    if library not in ("xgboost", "lightgbm") or not is_table(X):
        return X
    n_lists = check_table(model, column_names(X))
    if not (n_lists and nw.dependencies.is_pandas_dataframe(X)):
        return X
    if not thorough and sum(kind == "category" for kind in X.dtypes) >= n_lists:
        return X
    layout = read_objective(model).layout
    if not layout.categories:
        return X
    X = X.astype({c: "category" for c, kind in X.dtypes.items() if kind.kind == "O"})
    for j, known in own_categories(layout, [arranged(X, None)]).items():
        name, column = X.columns[j], X.iloc[:, j]
        unknown = list(set(column.dropna()) - set(known))
        if column.dtype != "category" and not (unknown and library == "xgboost"):
            column = column.astype("category")  # unless those numbers are codes
        if column.dtype == "category" and not unknown:
            column = column.cat.set_categories(known)
        elif column.dtype == "category" and library == "xgboost":
            raise ValueError(
                f"Column {name!r} has {listed_values(unknown)}, which XGBoost refuses, "
                f"for it knows only {listed_values(list(known))}. Correct those "
                "values, or set them to missing."
            )
        X[name] = column
    return X


def listed_values(values: list[Any]) -> str:
    """Return the first few values as text."""
    shown = ", ".join(map(repr, sorted(values, key=str)[:MAX_SHOWN]))
    return shown + " and others" * (len(values) > MAX_SHOWN)

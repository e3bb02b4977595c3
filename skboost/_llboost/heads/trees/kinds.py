"""Which models are made of trees."""

from typing import Any

from sklearn import ensemble
from sklearn.tree import BaseDecisionTree

from skboost._llboost.heads import objectives, wrappers
from skboost._llboost.heads.corrected import original_of
from skboost._llboost.heads.trees import xgboost_json

TREES = (
    BaseDecisionTree,
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.GradientBoostingRegressor,
    ensemble.GradientBoostingClassifier,
    ensemble.HistGradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
)
TREES_BY_DEFAULT = (
    ensemble.AdaBoostRegressor,
    ensemble.AdaBoostClassifier,
    ensemble.BaggingRegressor,
    ensemble.BaggingClassifier,
)


def is_made_of_trees(model: Any) -> bool:
    """Tell whether trees give the outputs of a model, which need not be fitted."""
    last = original_of(wrappers.all_layers(model)[-1])
    if library := objectives.library_of(last):
        return library != "xgboost" or not xgboost_json.is_linear(last)
    if isinstance(last, TREES):
        return True
    if (inner := getattr(last, "estimator", None)) is not None:
        return is_made_of_trees(inner)
    members = (each for _, each in getattr(last, "estimators", ()) if each != "drop")
    return isinstance(last, TREES_BY_DEFAULT) or any(map(is_made_of_trees, members))

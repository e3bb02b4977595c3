"""LLBoost for trained linear heads, and Star ensembles of skorch nets."""

from skboost._changes import ChangeReport, compare_models
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.linear.models import make_head
from skboost._llboost.heads.trees.boosters import wrap_booster
from skboost._migrations import register_old_paths
from skboost._star.estimators import StarEnsembleClassifier, StarEnsembleRegressor

register_old_paths()

__version__ = "0.1.0"

__all__ = [
    "ChangeReport",
    "FeatureSubspace",
    "LLBoostClassifier",
    "LLBoostRegressor",
    "StarEnsembleClassifier",
    "StarEnsembleRegressor",
    "compare_models",
    "make_head",
    "wrap_booster",
]

"""LLBoost patches trained models, and Star fits ensembles of nets and trees."""

from skboost._compare.compare import compare_models
from skboost._compare.report import ChangeReport
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models.boosters import wrap_booster
from skboost._llboost.models.linear_models import make_head
from skboost._llboost.trees.rule_trees import add_rules
from skboost._llboost.trees.rules import Condition, Rule, Rules
from skboost._migrations import register_old_paths
from skboost._star.estimators import StarEnsembleClassifier, StarEnsembleRegressor

__version__ = "0.2.0"

__all__ = [
    "ChangeReport",
    "Condition",
    "FeatureSubspace",
    "LLBoostClassifier",
    "LLBoostRegressor",
    "Rule",
    "Rules",
    "StarEnsembleClassifier",
    "StarEnsembleRegressor",
    "add_rules",
    "compare_models",
    "make_head",
    "wrap_booster",
]

register_old_paths()

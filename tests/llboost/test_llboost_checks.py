import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from skboost import LLBoostClassifier, LLBoostRegressor

# The checks' tables are mostly tall, so only a rank leaves anything to search.
ESTIMATORS = [
    booster(**parameters)
    for booster in (LLBoostRegressor, LLBoostClassifier)
    for parameters in (
        {},
        {"rank": 2},
        {"rank": 2, "solver": "random"},
        {"max_drift": 0.5},
        {"trees": True, "max_trees": 2},
        {"kernel": "laplacian"},
    )
]


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)

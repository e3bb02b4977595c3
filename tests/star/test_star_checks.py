import pytest
from nets import classifier, regressor
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from skboost import StarEnsembleClassifier, StarEnsembleRegressor

ESTIMATORS = [
    StarEnsembleRegressor(n_members=2),
    StarEnsembleClassifier(n_members=2),
    regressor(n_outputs_param="module__n_outputs"),
    classifier(),
]


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)

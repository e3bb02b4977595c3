import pytest
from nets import classifier, regressor, whole_batch
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    estimator_checks_generator,
)

from skboost import StarEnsembleClassifier, StarEnsembleRegressor

ESTIMATORS = [
    *(
        kind(n_members=2, epochs_per_member=1, star_epochs=1, cv=cv)
        for kind in (StarEnsembleRegressor, StarEnsembleClassifier)
        for cv in ("auto", None)
    ),
    regressor(n_outputs_param="module__n_outputs"),
    classifier(),
]


def name_of(check):
    return name_of(check.func) if hasattr(check, "func") else check.__name__


# A net's repr holds addresses, and a test's name must be the same in every process.
CHECKS = [
    pytest.param(estimator, check, id=f"{index}-{name_of(check)}")
    for index, each in enumerate(ESTIMATORS)
    for estimator, check in estimator_checks_generator(each)
]


@pytest.mark.parametrize(("estimator", "check"), CHECKS)
def test_scikit_learn_check(estimator, check):
    # Only the default net merges copies. With any other, batches would differ.
    if estimator.estimator and "weight_equivalence" in name_of(check):
        estimator = whole_batch(estimator)
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)

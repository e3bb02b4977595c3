"""new_classes="add": the head learns a class, and no protected row goes over to it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from skboost import LLBoostClassifier, make_head

X, DIGITS = load_digits(return_X_y=True)
X, NAMES = pd.DataFrame(X / 16).add_prefix("x"), np.array(list("badcehgfji"))[DIGITS]


def parts(known, added, n_old=200):
    place = np.random.default_rng(0).permutation(len(X))
    used = np.isin(NAMES, [*known, *added])
    masks = (
        (place < n_old) & np.isin(NAMES, [*known]),
        (place > 400) & (place < 1100),
        place >= 1100,
    )
    return [(X[mask & used], NAMES[mask & used]) for mask in masks]


@pytest.mark.parametrize(
    "head",
    [
        LogisticRegression(),
        LogisticRegression(fit_intercept=False),
        make_pipeline(StandardScaler(), LogisticRegression()),
        RidgeClassifier(),
        LinearSVC(random_state=0),
        MultinomialNB(),
    ],
    ids=str,
)
@pytest.mark.parametrize(("known", "added"), [("bd", "c"), ("bcdefg", "aj")])
def test_a_class_is_added_as_well_as_by_a_refit(head, known, added):
    old, new, test = parts(known, added)
    head = clone(head).fit(*old)
    model = LLBoostClassifier(FrozenEstimator(head), protect=old[0], preserve="labels")
    with pytest.raises(ValueError, match="new_classes='add'"):
        model.fit(*new)
    model.set_params(new_classes="add").fit(*new)

    assert model.classes_.tolist() == sorted(known + added)
    assert head.classes_.tolist() == sorted(known)
    assert_array_equal(model.predict(old[0]), head.predict(old[0]))
    refit = clone(head).fit(pd.concat([old[0], new[0]]), np.r_[old[1], new[1]])
    assert model.score(*test) > refit.score(*test) - 0.025
    if hasattr(head, "predict_proba"):
        assert_array_equal(
            model.classes_[model.predict_proba(test[0]).argmax(1)],
            model.predict(test[0]),
        )
        assert_allclose(
            np.exp(model.predict_log_proba(test[0])), model.predict_proba(test[0])
        )


def test_raw_weights_keep_their_order_and_their_scores():
    old, new, test = parts("bcd", "a", n_old=60)
    fitted = LogisticRegression().fit(*old)
    head = make_head(fitted.coef_[::-1], fitted.intercept_[::-1], fitted.classes_[::-1])
    model = LLBoostClassifier(head, protect=old[0], new_classes="add").fit(*new)
    assert (model.classes_.tolist(), model.preserve_) == (list("dcba"), "outputs")
    assert_allclose(
        model.decision_function(old[0])[:, :3], head.decision_function(old[0])
    )
    assert model.score(*test) > 0.9


def test_a_class_may_come_in_a_later_round_or_as_a_fix():
    old, new, test = parts("bcd", "a")
    head, later = FrozenEstimator(LogisticRegression().fit(*old)), new[1] == "a"
    model = LLBoostClassifier(
        head, protect=old[0], new_classes="add", preserve="labels"
    )
    fixed = clone(model).fit(new[0][later][:2], ["a", "a"], must_fix=True)
    assert fixed.predict(new[0][later][:2]).tolist() == ["a", "a"]
    for rows in (~later, later):
        model.partial_fit(new[0][rows], new[1][rows])
    assert model.score(*test) > 0.93


def test_labels_of_another_type_are_no_new_classes():
    old, new, _ = parts("bcd", "")
    head = FrozenEstimator(LogisticRegression().fit(*old))
    with pytest.raises(ValueError, match="another type"):
        LLBoostClassifier(head, protect=old[0], new_classes="add").fit(
            new[0], (new[1] == "b") * 1
        )

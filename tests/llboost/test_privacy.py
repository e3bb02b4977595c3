"""Nothing that a user ships, prints or pickles holds their rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

from skboost import FeatureSubspace, LLBoostRegressor

OLD, NEW, HOLDOUT = np.split(np.random.default_rng(0).normal(size=(300, 30)), [10, 100])
HEAD = FrozenEstimator(Ridge().fit(OLD, OLD[:, 0]))
CAT = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


def holds(stored, rows):
    return rows[3].tobytes() in stored


@pytest.mark.parametrize("changed_only", [True, False])
@pytest.mark.parametrize(
    "around", [clone, make_pipeline, FrozenEstimator, lambda m: GridSearchCV(m, {})]
)
def test_a_printed_estimator_shows_only_the_shape_of_its_rows(around, changed_only):
    table = pd.DataFrame({"mail": ["secret"] * 7})
    model = LLBoostRegressor(protect=table, holdout=["secret"] * 9)
    with config_context(print_changed_only=changed_only):
        texts = repr(around(model)), estimator_html_repr(around(model))
    assert "secret" not in "".join(texts)
    assert "<DataFrame of shape (7, 1)>" in repr(model)
    assert model.get_params()["protect"] is table


@pytest.mark.parametrize("protect", [OLD, FeatureSubspace.from_array(OLD)])
def test_a_fitted_pickle_holds_no_rows_and_asks_for_them_again(protect):
    model = LLBoostRegressor(HEAD, protect=protect, holdout=HOLDOUT)
    assert holds(pickle.dumps(model), OLD)
    stored = pickle.dumps(model.fit(NEW, NEW[:, 0]))
    assert not any(holds(stored, rows) for rows in (OLD, NEW, HOLDOUT))

    loaded = pickle.loads(stored)
    assert_array_equal(loaded.predict(NEW), model.predict(NEW))
    with pytest.raises(ValueError, match=r"set_params\(protect=..., holdout=...\)"):
        loaded.fit(NEW, NEW[:, 0])
    with pytest.raises(ValueError, match="only after partial_fit"):
        loaded.partial_fit(NEW, NEW[:, 0])
    loaded.set_params(protect=protect, holdout=None).fit(NEW, NEW[:, 0])
    assert_array_equal(loaded.coef_, model.coef_)


@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_everything_and_so_does_a_pickle_in_rounds(twin_of):
    model = LLBoostRegressor(HEAD, protect=OLD).fit(NEW[:50], NEW[:50, 0])
    stored = pickle.dumps(twin_of(model).partial_fit(NEW[50:], NEW[50:, 0]))
    assert holds(stored, OLD)
    assert holds(stored, NEW)
    assert not holds(pickle.dumps(model), OLD)


@pytest.mark.parametrize(
    "model",
    [CatBoostRegressor(cat_features=["mail"], **CAT), LGBMRegressor(verbose=-1)],
)
def test_a_patched_model_holds_only_the_categories_that_its_cuts_use(model):
    def rows(*mails):
        x = np.random.default_rng(len(mails)).normal(size=len(mails))
        return pd.DataFrame({"mail": pd.Categorical(mails), "x": x})

    X = rows(*["a", "b"] * 30)
    protect = rows("a", "b", *(f"secret{k}" for k in range(90)))
    new = rows("fixed", *["zed"] * 40, *(f"secret{k}" for k in range(90, 95)))
    patched = LLBoostRegressor(FrozenEstimator(model.fit(X, X["x"])), protect=protect)
    y = new["x"] + 9 * (new["mail"] == "zed")
    patched.set_params(max_trees=20, random_state=0).fit(
        new, y + 1, must_fix=np.arange(46) < 1
    )
    assert patched.score(new, y) > 0.5
    # CatBoost stores hashes, which its own tests look for.
    assert (b"zed" in pickle.dumps(patched.estimator_)) == hasattr(model, "booster_")
    assert not any(
        mail.encode() in pickle.dumps(patched) for mail in protect["mail"][2:]
    )

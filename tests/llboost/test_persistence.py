"""Users' pickles name these classes and read this state, so neither may move."""

import io
import pickle

import numpy as np
from problems import boost, make_data
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor, make_head


class Recorder(pickle.Unpickler):
    def __init__(self, stored):
        super().__init__(io.BytesIO(stored))
        self.paths = set()

    def find_class(self, module, name):
        if module.startswith("skboost"):
            self.paths.add(f"{module}.{name}")
        return super().find_class(module, name)


def test_pickles_hold_only_these_classes_and_fields():
    data = make_data("multiclass")
    raw = make_head(np.ones((3, 50)), classes=[0, 1, 2])
    models = [
        LLBoostRegressor(make_head(np.ones(50)), protect=data.X).fit(
            data.X_val, data.y_val
        ),
        LLBoostClassifier(raw, protect=data.X).fit(data.X_val, data.y_val),
        boost(OneVsRestClassifier(LogisticRegression()).fit(data.X, data.y), data),
    ]
    recorder = Recorder(pickle.dumps(models))
    regressor, _, classifier = recorder.load()
    assert recorder.paths == {
        "skboost._llboost.estimators.LLBoostClassifier",
        "skboost._llboost.estimators.LLBoostRegressor",
        "skboost._llboost.linear.LinearClassifier",
        "skboost._llboost.linear.LinearRegressor",
        "skboost._llboost.linear.logistic_link",
        "skboost._llboost.probing.BorrowedLink",
    }
    assert set(vars(regressor.estimator_)) == {"coef", "intercept"}
    assert set(vars(classifier.estimator_)) == {"coef", "intercept", "classes", "link"}
    link = {"head", "columns", "inverse", "intercept", "is_sparse"}
    assert set(vars(classifier.estimator_.link)) == link


def test_a_subspace_is_stored_as_plain_fields():
    subspace = FeatureSubspace.from_array(make_data("binary", n_train=200).X)
    spectrum = subspace.spectrum()
    recorder = Recorder(pickle.dumps(subspace))
    loaded = recorder.load()
    assert recorder.paths == {"skboost._llboost.feature_subspace.FeatureSubspace"}
    fields = {"rows", "weights", "n_samples", "precision", "radius", "feature_names"}
    assert set(loaded.__getstate__()) == fields
    assert loaded.spectrum().tolist() == spectrum.tolist()

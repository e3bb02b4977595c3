"""What a release wrote still opens, and programs written against it still run.

The release's own code, taken from git, writes the pickles. So they match the installed
dependencies, as a user's would.
"""

import inspect
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import skboost

# One commit for each version of the stored format.
RELEASES = {1: "5d36ae0", 2: "2086226", 3: "f027a02"}
HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("release"), HERE.parents[1]
    if not (root / ".git").exists():
        pytest.skip("The code of a release comes from git, and this is no clone.")
    archive, version = folder / "source.tar", request.param
    command = ["git", "archive", "--output", archive, RELEASES[version], "skboost"]
    subprocess.run(command, cwd=root, check=True)
    shutil.unpack_archive(archive, folder, filter="data")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    script = [HERE / "store.py", folder / "stored", str(version)]
    subprocess.run(
        [sys.executable, "-W", "ignore", *script],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        check=True,
    )
    stored = pickle.loads((folder / "stored").read_bytes())
    assert Path(stored["source"]).is_relative_to(folder)
    return stored


def test_estimators_open_whole_and_predict_the_same(release):
    for name, case in release["models"].items():
        model = pickle.loads(case["pickle"])
        assert type(model).__name__ in repr(model), name
        assert all(hasattr(model, attribute) for attribute in case["attributes"]), name
        for twin in (model, pickle.loads(pickle.dumps(model))):
            for method, expected in case["outputs"].items():
                outputs = getattr(twin, method)(case["X"])
                # Star's parts are converted, and then add up in another order.
                if name.startswith("star") and outputs.dtype.kind == "f":
                    assert_allclose(outputs, expected, 1e-11, 1e-13, err_msg=name)
                else:
                    assert_array_equal(outputs, expected, name)


def test_rules_open_whole(release):
    for name, case in release["models"].items():
        rules = getattr(pickle.loads(case["pickle"]), "rules_", ())
        assert len(rules) == len(case["rules"]) >= 12 * bool(case["fixes"]), name
        for rule, stored in zip(rules, case["rules"], strict=True):
            conditions = [vars(condition) for condition in rule.conditions]
            assert (rule.position, rule.change, conditions) == stored, name
            assert repr(rule).startswith(f"row {rule.position}: "), name


def test_estimators_can_be_cloned_and_fitted_again(release):
    for name, case in release["models"].items():
        model = pickle.loads(case["pickle"])
        X, y, fixes, outputs = (case[key] for key in ("X", "y", "fixes", "outputs"))
        twin = clone(model)
        if y is None:
            continue
        predicted = twin.fit(X, y, **fixes).predict(X)
        assert_array_equal(model.fit(X, y, **fixes).predict(X), predicted, name)
        if name.startswith("star"):  # a later net
            continue
        # Only a fit that is nearer to the targets may differ much.
        if is_classifier(model):
            better = np.mean(predicted == y) > np.mean(outputs["predict"] == y)
            assert better or np.mean(predicted == outputs["predict"]) > 0.85, name
        else:
            alike = np.corrcoef(predicted.ravel(), outputs["predict"].ravel())[0, 1]
            now, then = (np.linalg.norm(p - y) for p in (predicted, outputs["predict"]))
            assert now < then or alike > 0.9, name


def test_rounds_go_on_after_loading(release):
    for stored, latest, fixed in release["rounds"]:
        model = pickle.loads(stored)
        head, before = model.estimator, model.perturbation_
        assert model.partial_fit(*latest).score(*fixed) == 1
        assert not np.array_equal(model.perturbation_.round(6), before.round(6))
        assert_array_equal(model.predict(model.protect), head.predict(model.protect))


def test_reports_open_whole_and_print_the_same(release):
    for stored, fields, text in release["reports"]:
        report = pickle.loads(stored)
        assert repr(report) == text
        assert "price" in report._repr_html_()
        for name, value in fields.items():
            assert_array_equal(getattr(report, name), value, name)


def test_subspaces_open_and_protect_their_rows(release):
    for stored, rows in release["subspaces"]:
        subspace = pickle.loads(stored)
        expected = np.linalg.svd(np.asarray(rows, float), compute_uv=False)
        assert_allclose(subspace.spectrum(), expected, rtol=1e-5)
        assert clone(subspace, safe=False).merge(subspace).n_samples == 2 * len(rows)
        assert f"n_samples={len(rows)}" in repr(subspace)
    stored, rows = release["subspaces"][0]
    X, head = np.random.default_rng(1).normal(size=(60, 30)), np.ones(30)
    model = skboost.LLBoostRegressor(
        skboost.make_head(head), protect=pickle.loads(stored)
    )
    assert model.fit(X, X[:, 0]).perturbation_.any()
    assert_allclose(model.predict(rows), rows @ head)


def test_signatures_only_grow_by_optional_parameters(release):
    assert len(release["signatures"]) > 40
    for name, released in release["signatures"].items():
        now = inspect.signature(pkgutil.resolve_name(name)).parameters
        for position, (parameter, kind, default) in enumerate(released):
            assert now[parameter].kind == kind, name
            if default is not inspect.Parameter.empty:  # or it may have gained one
                assert now[parameter].default == default, name
            if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
                assert list(now)[position] == parameter, name
        added = set(now) - {parameter for parameter, _, _ in released}
        assert all(now[p].default is not inspect.Parameter.empty for p in added), name


@pytest.mark.parametrize(
    "kind", [skboost.LLBoostClassifier, skboost.StarEnsembleRegressor]
)
def test_a_parameter_added_later_gets_its_default(kind):
    model = kind(verbose=2, random_state=7)
    del model.verbose
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.get_params() == kind(random_state=7).get_params()

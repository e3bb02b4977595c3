"""Protected rows that are read in passes: from a file, a Dask array or a device."""

from collections import Counter

import array_api_strict
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import drifted_classes, mapped, peak_of, set_everywhere
from sklearn.base import clone
from strict import DEVICE, open_strict

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor, make_head
from skboost._llboost.core.constraints import Findings
from skboost._llboost.linear import protected
from skboost._llboost.linear.convex import projection, smooth, solver
from skboost._utils import blocks
from skboost.exceptions import ConflictError


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    set_everywhere(monkeypatch, "BLOCK_ENTRIES", 2**14)


@pytest.fixture(params=["file", "dask", "device"])
def store(request, tmp_path, monkeypatch):
    if request.param == "device":
        set_everywhere(monkeypatch, "open_backend", open_strict)
    return {
        "file": lambda X: mapped(tmp_path, X),
        "dask": lambda X: da.from_array(X, chunks=(1100, 7)),
        "device": lambda X: array_api_strict.asarray(X, device=DEVICE),
    }[request.param]


def test_labels_stay_and_the_gain_is_that_of_rows_in_memory(store):
    head, old, new, test = drifted_classes(5, 4000)
    held = LLBoostClassifier(head, protect=old).fit(*new)
    model = LLBoostClassifier(head, protect=store(old)).fit(*new)

    assert_array_equal(model.predict(old), head.predict(old))
    drift = np.abs(model.decision_function(old) - head.decision_function(old)).max()
    assert model.train_drift_ == pytest.approx(drift, rel=1e-4)
    assert held.score(*test) > head.score(*test) + 0.1
    assert model.score(*test) == pytest.approx(held.score(*test), abs=0.02)


@pytest.mark.parametrize("gamma", [0.3, 100.0])
def test_a_regressors_optimum_does_not_depend_on_where_the_rows_are(gamma, store):
    _, old, (X, _), _ = drifted_classes(5, 4000, dtype=float)
    head, y = make_head(np.zeros(20), 0.0), X[:, 0] + X[:, -1]
    model = LLBoostRegressor(head, gamma=gamma, max_drift=0.2)
    expected = model.set_params(protect=old).fit(X, y).perturbation_
    model.set_params(protect=store(old)).fit(X, y)
    assert 0.199 < np.abs(model.predict(old)).max() <= 0.2
    assert_allclose(model.perturbation_, expected, atol=1e-5)


def test_rows_are_fixed_within_max_drift(store):
    head, old, (X, y), _ = drifted_classes(5, 4000)
    wrong = np.flatnonzero(head.predict(X) != y)[:3]
    model = LLBoostClassifier(head, protect=store(old), max_drift=2.0)
    model.fit(X, y, must_fix=np.isin(np.arange(len(y)), wrong))
    assert_array_equal(model.predict(X[wrong]), y[wrong])
    assert_array_equal(model.predict(old), head.predict(old))
    assert np.abs(model.decision_function(old) - head.decision_function(old)).max() <= 2


def test_near_rows_that_found_no_room_spare_passes(store, monkeypatch):
    head, old, new, _ = drifted_classes(5, 4000)
    model = LLBoostClassifier(head, protect=store(old))
    monkeypatch.setattr(solver, "MIN_ADDED_ROWS", 1)
    reduce, purposes = blocks.RowSource.reduce, []

    def counted(*arguments):
        purposes.append(arguments[-1])
        return reduce(*arguments)

    monkeypatch.setattr(blocks.RowSource, "reduce", counted)
    assert_array_equal(model.fit(*new).predict(old), head.predict(old))
    n_passes = len(purposes)
    nothing = Findings(0.0, 0, {})
    monkeypatch.setattr(solver.WorkingSet, "check_next", lambda *_: nothing)
    model.fit(*new)
    assert n_passes < len(purposes) - n_passes


def test_a_clash_names_the_stored_row(store):
    head, old, _, _ = drifted_classes(5, 4000)
    X = old[[3210]]
    with pytest.raises(ConflictError) as error:
        LLBoostClassifier(head, protect=store(old)).fit(
            X, (head.predict(X) + 1) % 5, must_fix=True
        )
    assert list(error.value.rows) == [0]
    assert error.value.protected_rows[0] == 3210


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("row", [1, 2, 3999])
def test_a_row_that_is_not_finite_is_found(value, row, store):
    head, old, new, _ = drifted_classes(5, 4000)
    old[row, 3] = value
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        LLBoostClassifier(head, protect=store(old)).fit(*new)


def test_a_rare_direction_that_the_sample_misses_is_protected(store):
    head, old, new, _ = drifted_classes(5, 4000)
    unseen = np.setdiff1d(np.arange(4000), blocks.rows_to_sample(store(old), 5))[:5]
    old[:, -1], old[unseen] = 0, new[0][:5]
    model = LLBoostClassifier(head, protect=store(old)).fit(*new)
    assert model.status_ == "boosted"
    assert_array_equal(model.predict(old), head.predict(old))


def test_memory_hardly_grows_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 2**17)
    monkeypatch.setattr(projection, "MANY_INEQUALITIES", 50)
    monkeypatch.setattr(smooth, "MANY_SCORES", 1)
    monkeypatch.setattr(smooth, "MANY_GROUPS", 100)
    head, old, new, test = drifted_classes(20, 300_000)
    model = LLBoostClassifier(head, protect=mapped(tmp_path, old))
    assert peak_of(model.fit, *new) < old.nbytes  # and half of the rows' scores
    assert_array_equal(model.predict(old), head.predict(old))
    assert model.score(*test) > head.score(*test) + 0.02


def test_a_bar_shows_each_pass_and_a_clone_shares_the_file(tmp_path, capsys):
    head, old, new, _ = drifted_classes(5, 4000)
    model = LLBoostClassifier(head, protect=mapped(tmp_path, old), verbose=1)
    assert clone(model).fit(*new).protect is model.protect
    shown = capsys.readouterr().err
    assert "summary: 100%" in shown
    assert "check: 100%" in shown


@pytest.mark.parametrize("store", ["file", "dask"], indirect=True)
def test_a_search_among_narrow_leads_spares_a_check(store, monkeypatch):
    head, old, new, _ = drifted_classes(5, 4000)
    passes, reduce = [], blocks.RowSource.reduce
    monkeypatch.setattr(
        blocks.RowSource,
        "reduce",
        lambda *given: passes.append(given[-1]) or reduce(*given),
    )
    model = LLBoostClassifier(head, protect=store(old))
    expected, n_checks = model.fit(*new).perturbation_, passes.count("check")
    passes.clear()
    monkeypatch.setattr(protected, "MANY_OUTPUTS", 5)
    assert_allclose(model.fit(*new).perturbation_, expected, atol=1e-3)
    assert passes == ["summary", "search", *["check"] * (n_checks - 1)]


@pytest.fixture
def traffic(monkeypatch):
    """Count at the device itself, so that no transfer can go round the count."""
    counts, kind = Counter(), type(array_api_strict.asarray(0))

    def count(owner, name, tally):
        original = getattr(owner, name)

        def counted(data, *arguments, **options):
            counts.update(tally(data))
            return original(data, *arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for name in ("__dlpack__", "__float__", "__int__", "__bool__", "__index__"):
        count(kind, name, lambda array: {"waits": 1, "down": array.size})
    count(
        array_api_strict,
        "asarray",
        lambda data: {"up": 0 if isinstance(data, kind) else np.size(data)},
    )
    count(blocks.RowSource, "reduce", lambda _: {"passes": 1})
    set_everywhere(monkeypatch, "open_backend", open_strict)
    return counts


def traffic_of(counts, n_classes, n_rows, on_device=False):
    head, old, new, _ = drifted_classes(n_classes, n_rows, n_new=200)
    old = array_api_strict.asarray(old, device=DEVICE) if on_device else old
    counts.clear()
    assert LLBoostClassifier(head, protect=old).fit(*new).status_ == "boosted"
    return counts.copy()


def test_rows_go_up_once_a_pass_and_never_come_down(traffic, monkeypatch):
    monkeypatch.setattr(blocks, "MANY_SCORES", 1)
    size = 100_000 * 20
    counts = traffic_of(traffic, 4, 100_000)
    # The first pass skips rows, and every check reads them all.
    assert counts["passes"] - 1 < counts["up"] / size < counts["passes"] + 0.25
    counts = traffic_of(traffic, 4, 100_000, on_device=True)
    assert counts["up"] < size / 4
    # A check brings back one number a row. The rest is for the small dual problems.
    assert counts["down"] - 100_000 * (counts["passes"] - 1) < size / 4


def test_waiting_for_the_device_does_not_grow_with_rows_or_classes(traffic):
    sizes = (4, 4000), (4, 200_000), (40, 4000)
    few, *many = (traffic_of(traffic, *size, on_device=True) for size in sizes)
    # The solver's steps vary a little. 200,000 rows are 250 blocks in each pass.
    assert max(counts["waits"] for counts in many) < 1.5 * few["waits"]


def test_a_summary_is_summed_on_the_device(traffic):
    rows = np.random.default_rng(0).normal(size=(100_000, 60))
    FeatureSubspace.from_array(array_api_strict.asarray(rows, device=DEVICE))
    assert traffic["down"] < 10 * 61**2  # of 184 blocks

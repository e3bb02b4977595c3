"""A patch below the last layer learns more, and keeps the original's promises."""

import copy
import importlib
import pickle
import random
import re
import sys

import numpy as np
import peft
import pytest
import skorch
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from skboost import LLBoostClassifier, LLBoostRegressor, compare_models
from skboost._torch import training
from skboost.exceptions import ConflictError, HeadKeptWarning
from skboost.nn import boost_model, extract_features

# Old rows have no signal in the last three columns, and new ones have it there alone.
OLD, NEW = torch.randn(2, 900, 6, generator=torch.Generator().manual_seed(0))
OLD[:, 3:] *= 0.05
NEW[:, :3] *= 0.05
Y = NEW[:, 3:].argmax(dim=1)
DATA = (OLD[:200], None), (NEW[:150], Y[:150])


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(training, "MOST_CHECKS", 4)


def network(n_outputs=3, width=16):
    """Return a net that is blind to the last three columns."""
    torch.manual_seed(0)
    hidden = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout()
    model = nn.Sequential(*hidden, nn.Linear(width, n_outputs))
    model[0].weight.data[:, 3:] = 0
    return model.eval()


def labels(model, X):
    return model(X).argmax(dim=-1)


def accuracy(model):
    return (labels(model, NEW[150:]) == Y[150:]).float().mean()


def test_only_the_named_modules_of_a_copy_change_and_no_label_does():
    model = network().train()
    model[0].bias.requires_grad_(False)
    original = copy.deepcopy(model)
    states = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    torch_state = torch.get_rng_state()
    with torch.inference_mode():
        patched, booster = boost_model(model, *DATA, unfreeze="0")

    assert torch.equal(torch.get_rng_state(), torch_state)
    assert pickle.dumps((random.getstate(), np.random.get_state())) == states  # noqa: NPY002
    old, new = original.state_dict(), patched.state_dict()
    torch.testing.assert_close(model.state_dict(), old, atol=0, rtol=0)
    assert {key[0] for key in old if not old[key].equal(new[key])} == {"0", "4"}
    assert all(m.training for m in (*model.modules(), *patched.modules()))
    for own, other in zip(patched.parameters(), original.parameters(), strict=True):
        assert (own.requires_grad, own.grad) == (other.requires_grad, None)

    model.eval(), patched.eval()
    assert torch.equal(labels(patched, OLD[:200]), labels(model, OLD[:200]))
    assert accuracy(patched) > 0.7 > accuracy(boost_model(model, *DATA)[0]) + 0.2
    booster = pickle.loads(pickle.dumps(booster))
    assert (booster.status_, booster.preserve_, booster.n_flips_) == (
        "boosted",
        "labels",
        0,
    )
    assert booster.unfrozen_ == ("0",)
    settings = booster.get_params(deep=False) | {"estimator": None}
    assert settings == LLBoostClassifier().get_params()
    drift = (patched(OLD[:200]) - model(OLD[:200])).abs().max().item()
    assert booster.train_drift_ == pytest.approx(drift, abs=1e-5)
    features, y = extract_features(patched, DATA[1])
    assert_array_equal(booster.predict(features), labels(patched, NEW[:150]))
    assert booster.best_score_ == booster.score(features, y)


class Stream(IterableDataset):
    def __init__(self, *columns):
        self.samples = zip(*columns, strict=True)

    def __iter__(self):
        return self.samples  # which can be read only once


def test_one_seed_fixes_the_result_for_every_form_of_data(monkeypatch):
    def weights(hold, seed):
        data, settings = (
            (hold(OLD[:200]), hold(*DATA[1])),
            LLBoostClassifier(random_state=seed),
        )
        return boost_model(network(), *data, booster=settings, unfreeze=["0"])[0][
            0
        ].weight

    def shuffled(*columns):
        return DataLoader(TensorDataset(*columns), 20, shuffle=True)

    monkeypatch.setattr(training, "MOST_CHECKS", 1)
    first = weights(TensorDataset, 1)
    assert torch.equal(weights(Stream, 1), first)
    torch.testing.assert_close(weights(shuffled, 1), first, atol=1e-4, rtol=0)
    assert not torch.allclose(weights(TensorDataset, 2), first, atol=1e-3)


def test_a_regressor_keeps_max_drift_and_its_fixes(monkeypatch):
    loss, rounds = training.DistillationLoss, []
    penalise = loss.raise_penalties
    monkeypatch.setattr(loss, "raise_penalties", lambda *a: rounds.append(penalise(*a)))
    model, y = network(1, width=8), NEW[:, 3:4]
    settings, mask = LLBoostRegressor(max_drift=0.02), np.arange(150) == 7
    patched, booster = boost_model(
        model,
        DATA[0],
        (NEW[:150], y[:150]),
        booster=settings,
        must_fix=mask,
        unfreeze="0",
    )
    assert rounds  # the last layer alone could not repair what was first learned
    assert booster.unfrozen_ == ("0",)
    assert (patched(OLD[:200]) - model(OLD[:200])).abs().max() <= 0.02
    assert patched(NEW[7:8]).item() == pytest.approx(y[7].item(), abs=1e-3)
    before, after = ((m(NEW[150:]) - y[150:]).square().mean() for m in (model, patched))
    assert after < 0.85 * before


def test_fixes_that_no_last_layer_allows():
    model, twins = network(), OLD[:3] + torch.tensor([0, 0, 0, 2.0, 0, 0])
    fixes = twins, (labels(model, twins) + 1) % 3
    with pytest.raises(ConflictError):
        boost_model(model, (OLD[:20], None), fixes, must_fix=True)
    patched, _ = boost_model(
        model,
        (OLD[:20], None),
        fixes,
        booster=LLBoostClassifier(gamma=100.0),
        must_fix=True,
        unfreeze="0",
    )
    assert torch.equal(labels(patched, twins), fixes[1])
    assert torch.equal(labels(patched, OLD[:20]), labels(model, OLD[:20]))


def test_fixes_that_ruin_other_rows_are_refused_unless_accepted():
    model, protected = network(), (OLD[:60], None)

    def fix(X, **settings):
        fixes = X, (labels(model, X) + 1) % 3
        booster = LLBoostClassifier(**settings)
        patched, booster = boost_model(
            model, protected, fixes, booster=booster, must_fix=True, unfreeze="0"
        )
        assert torch.equal(labels(patched, X), fixes[1])
        changed = labels(patched, OLD[100:]) != labels(model, OLD[100:])
        return changed.float().mean(), booster

    with pytest.raises(ConflictError, match=r"likely to ruin.*numeric gamma"):
        fix(OLD[60:64])
    changed, booster = fix(OLD[60:64], gamma=50.0)
    assert changed > 0.15
    assert booster.unfrozen_ == ("0",)


def test_gamma_bounds_the_last_layers_step():
    model = network()
    patched, booster = boost_model(
        model, *DATA, booster=LLBoostClassifier(gamma=1.0), unfreeze="0"
    )
    steps = (
        a - b
        for a, b in zip(patched[4].parameters(), model[4].parameters(), strict=True)
    )
    assert 0.9 < nn.utils.parameters_to_vector(steps).norm() <= 1 + 1e-6
    assert (booster.unfrozen_, booster.n_flips_) == (("0",), 0)


def test_training_under_autocast():
    model = network()
    with torch.autocast("cpu", torch.bfloat16):
        patched, booster = boost_model(model, *DATA, unfreeze="0")
        assert torch.equal(labels(patched, OLD[:200]), labels(model, OLD[:200]))
        assert accuracy(patched) > 0.7
    assert (booster.unfrozen_, booster.n_flips_) == (("0",), 0)


def test_a_fix_that_contradicts_a_protected_sample_is_named(monkeypatch):
    monkeypatch.setattr(training, "MOST_ROUNDS", 1)
    model = network()
    fixes = OLD[4:5], (labels(model, OLD[4:5]) + 1) % 3
    with pytest.raises(ConflictError) as caught:
        boost_model(model, (OLD[:9], None), fixes, must_fix=True, unfreeze="0")
    assert caught.value.protected_rows.tolist() == [4]


@pytest.mark.parametrize(
    ("n_new", "reason"), [(150, "the deeper patch scores"), (12, "too few")]
)
@pytest.mark.filterwarnings("ignore:The head is wrong on every")
def test_the_last_layers_patch_is_returned_if_it_is_as_good(n_new, reason):
    model = network()
    data = (OLD[:3], None), (OLD[3 : 3 + n_new] / 9 + 3, torch.ones(n_new).long())
    with pytest.warns(UserWarning, match=f"Only the last layer.*{reason}"):
        patched, booster = boost_model(model, *data, unfreeze="0")
    assert booster.unfrozen_ == ()
    expected = boost_model(model, *data)[0].state_dict()
    torch.testing.assert_close(patched.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("unfreeze", "limit"), [(None, None), (None, 0.03), ("0", None)]
)
def test_half_precision_keeps_its_type_and_its_labels(unfreeze, limit):
    model, new = network().bfloat16(), OLD[:150].flip(0) + NEW[:150]
    data = DATA[0], (new, (new[:, :3] + 2 * new[:, 3:]).argmax(dim=1))
    settings, holdout = LLBoostClassifier(max_change_rate=limit), (OLD[200:], None)
    patched, booster = boost_model(
        model, *data, booster=settings, unfreeze=unfreeze, holdout=holdout
    )
    assert {w.dtype for w in patched.parameters()} == {torch.bfloat16}
    assert (booster.status_, booster.unfrozen_) == ("boosted", tuple(unfreeze or ()))
    assert not len(compare_models(model, patched, DATA[0]).changed)
    assert (
        compare_models(model, patched, holdout).change_rate_bound
        <= booster.change_rate_bound_
    )
    step = patched[4].weight.float() - model[4].weight.float()
    assert_allclose(booster.perturbation_[:, :-1], step.detach(), atol=1e-6)


@pytest.mark.parametrize("unfreeze", [None, "0"])
def test_the_change_rate_is_that_of_the_returned_model(unfreeze):
    model, holdout = network(), (OLD[200:], None)
    new = OLD[:150].flip(0) + NEW[:150]
    data = (OLD[:10], None), (new, (new[:, :3] + 2 * new[:, 3:]).argmax(dim=1))
    rates = []
    for limit in (None, 0.02):
        settings = LLBoostClassifier(preserve="labels", max_change_rate=limit)
        patched, booster = boost_model(
            model, *data, booster=settings, holdout=holdout, unfreeze=unfreeze
        )
        report = compare_models(model, patched, holdout)
        assert booster.change_rate_ == report.change_rate
        assert booster.change_rate_bound_ == (limit or report.change_rate_bound)
        assert (booster.n_flips_, booster.holdout) == (0, None)
        assert booster.unfrozen_ == tuple(unfreeze or ())
        rates.append(report.change_rate_bound)
    assert 0.01 < rates[1] <= 0.02 < rates[0]


def tagger():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=40,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.3,
    )
    return transformers.BertForTokenClassification(config).eval()


@pytest.mark.parametrize(("unfreeze", "n_fixed"), [(None, 0), (None, 1), ("bert", 0)])
def test_a_text_changes_if_any_of_its_tokens_does(unfreeze, n_fixed):
    model, ids = tagger(), torch.randint(40, (400, 4))
    ids[:, 0], ids[:, 1] = (
        torch.randperm(1600)[:400].view(1, -1) // torch.tensor([[40], [1]]) % 40
    )  # no two alike
    texts = {"input_ids": ids, "attention_mask": torch.arange(4) < 2 + ids[:, :1] % 3}
    old, new, unseen = (
        {k: v[rows] for k, v in texts.items()}
        for rows in np.split(np.arange(400), [2, 100])
    )
    y = (new["input_ids"] < 10).long()
    y[0] = model(**new).logits[0].argmax(dim=1)
    settings = LLBoostClassifier(preserve="labels", max_change_rate=0.1, margin=0.0)
    patched, booster = boost_model(
        model,
        (old, None),
        (new, y),
        booster=settings,
        must_fix=np.arange(98) < n_fixed,
        unfreeze=unfreeze,
        holdout=(unseen, None),
    )
    before, after = (m(**unseen).logits.argmax(dim=2) for m in (model, patched))
    changed = ((before != after) & unseen["attention_mask"]).any(dim=1)
    assert 0.03 < booster.change_rate_ == changed.sum().item() / 300 < 0.075
    assert_allclose(booster.coef_, patched.classifier.weight.detach())
    assert booster.unfrozen_ == (("bert",) if unfreeze else ())


def test_a_limit_that_no_step_meets():
    model, settings = network(1), LLBoostRegressor(max_drift=1e-3, max_change_rate=0.05)
    rows = {"holdout": (NEW[150:] * 1e3, None), "booster": settings, "unfreeze": "0"}
    model[0].weight.data[:, :3] *= 1e-3
    data = (OLD[:1] * 0, None), (NEW[:150], NEW[:150, 3:4])
    with pytest.warns(HeadKeptWarning, match="max_change_rate"):
        patched, booster = boost_model(model, *data, **rows)
    assert (booster.status_, booster.change_rate_, booster.unfrozen_) == (
        "change_rate",
        0,
        (),
    )
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_skorch_net_comes_back_as_one():
    net = skorch.NeuralNetClassifier(
        network(), criterion=nn.CrossEntropyLoss
    ).initialize()
    before = net.predict(OLD)
    patched, _ = boost_model(net, *DATA, unfreeze="0")
    test = NEW[150:], Y[150:].numpy()
    assert patched.score(*test) > 0.7 > net.score(*test)
    assert_array_equal(net.predict(OLD), before)
    assert_array_equal(patched.predict(OLD[:200]), before[:200])
    assert patched.optimizer_.param_groups[0]["params"][0] is patched.module_[0].weight


@pytest.mark.filterwarnings("ignore:Could not find a config")
@pytest.mark.parametrize(
    ("adapted", "unfreeze"), [("0", "base_model"), ("2", "base_model.model.0")]
)
def test_a_peft_model_saves_all_that_was_trained(adapted, unfreeze, tmp_path):
    def base():
        first, _, tanh, _, last = network()
        return nn.Sequential(first, tanh, nn.Linear(16, 16), last)

    config = peft.LoraConfig(r=4, target_modules=[adapted])
    model = peft.get_peft_model(base(), config).eval().requires_grad_(False)
    patched, booster = boost_model(model, *DATA, unfreeze=unfreeze)
    assert booster.unfrozen_ == (unfreeze,)
    patched.save_pretrained(tmp_path)
    served = peft.PeftModel.from_pretrained(base(), tmp_path).eval()
    torch.testing.assert_close(served(NEW), patched(NEW))
    assert accuracy(served) > accuracy(model) + 0.2
    assert torch.equal(labels(served, OLD[:200]), labels(model, OLD[:200]))


LIMITED = LLBoostClassifier(max_change_rate=0.01)
HALVES = LLBoostClassifier(validation_fraction=0.5)


def test_validation_fraction_is_the_share_held_out_of_training(monkeypatch):
    monkeypatch.setattr(training, "LEAST_GAIN", np.inf)  # so the warning counts them
    with pytest.warns(UserWarning, match="on 75 held-out new samples"):
        _, booster = boost_model(network(), *DATA, booster=HALVES, unfreeze="0")
    assert booster.validation_fraction == 0.5


def test_a_missing_torch_is_named(monkeypatch):
    for name in [
        name for name in sys.modules if re.match("skboost.*(nn$|torch)", name)
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="'torch' extra"):
        importlib.import_module("skboost.nn")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unfreeze": "body.O"}, r"nearest names.*'body\.0'"),
        ({"unfreeze": "1"}, r"\['body\.1'\]"),
        ({"unfreeze": "body.2"}, "no weights"),
        ({"unfreeze": True}, "takes names"),
        ({"unfreeze": [nn.Tanh()]}, "takes names"),
        ({"booster": LLBoostClassifier(preserve="outputs")}, "keep labels.*max_drift"),
        (
            {"val_data": (NEW, NEW[:, :3]), "booster": LLBoostRegressor()},
            r"\(max_drift=",
        ),
        ({"booster": LLBoostClassifier(trees=True)}, "nor do added trees"),
        ({"booster": LLBoostClassifier(rules=[])}, "no rules"),
        ({"booster": LLBoostClassifier(ignore_columns=[0])}, "no ignore_columns"),
        ({"booster": LLBoostClassifier(teacher=LLBoostClassifier())}, "no teacher"),
        ({"booster": HALVES, "unfreeze": None}, "validation_fraction.*Give unfreeze"),
        ({"booster": HALVES, "must_fix": True}, "validation_fraction.*no others"),
        ({"booster": LLBoostClassifier(rank=2)}, "last layer alone"),
        ({"booster": LLBoostClassifier(new_classes="add")}, "Add them first"),
        ({"val_data": (NEW, Y + 1)}, "unknown to the head"),
        ({"val_data": DataLoader([(NEW, Y)], None)}, "single samples"),
        ({"booster": LIMITED}, r"boost_model\(holdout="),
        ({"booster": LIMITED, "holdout": (OLD[-50:], None)}, "at least 299"),
        ({"holdout": DataLoader(OLD[:200], 7, shuffle=True)}, "holdout are protected"),
    ],
)
def test_refusals_give_the_way_out(settings, message):
    model = nn.Sequential()
    model.add_module("body", network())
    given = {"train_data": DATA[0], "val_data": DATA[1], "unfreeze": "body.0"}
    with pytest.raises(ValueError, match=message):
        boost_model(model, **given | settings)

"""compare_models takes torch modules, and their data as boost_model does."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from skboost import compare_models

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(dim=1)


def pair(n_outputs, *end):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Dropout(), nn.Linear(4, n_outputs), *end) for _ in "ab"]


def scores(models):
    return [model[1](X).detach().numpy() for model in models]


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        (pd.DataFrame(X.double().numpy()), pd.Series(Y, index=range(100, 0, -1))),
        ((X, Y),),
        (TensorDataset(X), Y.tolist()),
        (StackDataset(input=X, label=Y),),
        (DataLoader(TensorDataset(X, Y), 7),),
    ],
)
def test_every_form_of_data(data):
    models = pair(3)
    report = compare_models(*models, *data, by=Y)
    old, new = scores(models)
    assert_array_equal(report.changed, np.flatnonzero(old.argmax(1) != new.argmax(1)))
    assert_allclose(report.drifts, np.abs(new - old).max(axis=1), atol=1e-6)
    assert report.segments[2].score_after == np.mean(new.argmax(1)[Y == 2] == 2)
    assert all(model.training for model in models)


def test_a_training_loader_is_read_whole_and_in_order():
    loader = DataLoader(TensorDataset(X, Y), 7, shuffle=True, drop_last=True)
    reports = [compare_models(*pair(3), *data, by=Y) for data in ([loader], (X, Y))]
    assert_array_equal(reports[0].changed, reports[1].changed)
    assert_array_equal(reports[0].segments[1].changed, reports[1].segments[1].changed)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("end", [(), (nn.Sigmoid(),)])
def test_one_output_for_two_classes_also_once_scripted(end, monkeypatch):
    monkeypatch.setattr("skboost._compare.scores.N_RESAMPLES", 5)
    models, y = pair(1, *end), X[:, 0] > 0
    old, new = scores(models)
    models[0] = torch.jit.script(models[0])
    report = compare_models(*models, X, y, scoring="roc_auc")
    assert_array_equal(report.changed, np.flatnonzero((old > 0) != (new > 0)))
    assert report.score_after == pytest.approx(roc_auc_score(y, new))
    assert report.in_probability == bool(end)


def test_values_and_several_labels():
    models = pair(2)
    old, new = scores(models)
    assert compare_models(*models, X, new).score_after == pytest.approx(1)
    report = compare_models(*models, X, new > 0)
    assert_array_equal(
        report.fixed, np.flatnonzero(((old > 0) != (new > 0)).any(axis=1))
    )


def test_a_causal_models_tokens_are_rows():
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    models = [transformers.GPT2LMHeadModel(config).eval() for _ in "ab"]
    ids = torch.randint(5, (20, 4))
    report = compare_models(*models, {"input_ids": ids}, ids, by=np.arange(20) < 3)
    right = models[1](ids).logits.argmax(dim=2)[:, :-1] == ids[:, 1:]
    assert report.score_after == pytest.approx(right.float().mean().item())
    assert len(report.segments[True].drifts) == 9

"""skboost.nn, and skorch nets and MLPs as heads."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from problems import KINDS, boost, make_data, outputs
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost.nn import boost_model, extract_features

DATA = make_data("multiclass", n_val=200, n_features=6)
X, Y, X_VAL, Y_VAL = map(
    torch.tensor, (np.float32(DATA.X), DATA.y, np.float32(DATA.X_val), DATA.y_val)
)


def network(n_outputs=3, *end, width=40):
    torch.manual_seed(0)
    hidden = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout()
    return nn.Sequential(*hidden, nn.Linear(width, n_outputs), *end)


def run(model, *args, **kwargs):
    output = copy.deepcopy(model).eval()(*args, **kwargs)
    return getattr(output, "logits", output).detach()


def changed(model, boosted):
    old, new = model.state_dict(), boosted.state_dict()
    assert type(model) is type(boosted)
    assert {k: v.dtype for k, v in old.items()} == {k: v.dtype for k, v in new.items()}
    return {key for key in old if not torch.equal(old[key], new[key])}


@pytest.mark.parametrize("end", [(), (nn.Softmax(1),), (nn.LogSoftmax(1),)])
def test_only_the_last_layer_of_a_copy_changes(end):
    model = network(3, *end)
    model[1].eval()
    original = copy.deepcopy(model)
    boosted, booster = boost_model(model, (X, Y), (X_VAL, Y_VAL))

    assert changed(original, model) == set()
    assert changed(model, boosted) == {"4.weight", "4.bias"}
    for net in (model, boosted):
        assert [m.training for m in net.modules()] == [
            m.training for m in original.modules()
        ]
        assert not any(m._forward_hooks for m in net.modules())
    assert_allclose(run(boosted, X), run(model, X), atol=1e-5)
    assert booster.best_score_ == np.mean(
        run(boosted, X_VAL).argmax(1).numpy() == DATA.y_val
    )
    assert booster.best_score_ > booster.baseline_score_ + 0.2


class ByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.body = network()[4], network()[:4]

    def forward(self, input):
        return self.last(self.body(input))


@pytest.mark.parametrize(
    "hold",
    [
        lambda X, y: (X.double().numpy(), y.tolist()),
        lambda X, y: ({"input": X}, y),
        TensorDataset,
        lambda X, y: StackDataset(input=X, labels=y),
        lambda X, y: DataLoader(TensorDataset(X, y), 7, shuffle=True),
        lambda X, y: DataLoader(StackDataset(input=X, labels=y), 7, shuffle=True),
    ],
)
def test_every_form_of_data_gives_the_same_layer(hold):
    expected = boost_model(network(), (X, None), (X_VAL, Y_VAL))[0][4].weight
    boosted, _ = boost_model(ByName(), hold(X, Y), hold(X_VAL, Y_VAL))
    assert_allclose(boosted.last.weight.detach(), expected.detach(), atol=1e-3)


def test_extract_features():
    model = network()
    features, labels = extract_features(model, TensorDataset(X_VAL, Y_VAL), layer="4")
    assert_allclose(features, run(model[:4], X_VAL), atol=1e-6)
    assert_array_equal(labels, Y_VAL)
    assert extract_features(model, TensorDataset(X))[1] is None


@pytest.mark.parametrize(
    ("model", "y", "kind"),
    [
        (network(1, nn.Sigmoid()), (Y_VAL[:, None] == 0).float(), LLBoostClassifier),
        (network(1, nn.Flatten(0)), Y_VAL == 0, LLBoostClassifier),
        (network(1), X_VAL[:, 0], LLBoostRegressor),
        (network(2).double(), X_VAL[:, :2], LLBoostRegressor),
    ],
)
def test_the_targets_choose_the_booster(model, y, kind):
    _, booster = boost_model(model, (X, None), (X_VAL, y))
    assert type(booster) is kind
    assert booster.best_score_ > booster.baseline_score_
    assert booster.train_drift_ < 1e-5


def test_labels_are_kept_when_rows_outnumber_features():
    model, rows = network(width=12), torch.tensor(DATA.X_test).float()
    settings = LLBoostClassifier(gamma=5.0, scoring="neg_log_loss")
    boosted, booster = boost_model(
        model, (rows, None), (X_VAL, Y_VAL), booster=settings
    )
    assert (booster.preserve_, booster.n_flips_) == ("labels", 0)
    assert changed(model, boosted)
    assert torch.equal(run(boosted, rows).argmax(1), run(model, rows).argmax(1))
    assert settings.estimator is None


def test_streamed_rows_give_the_same_regressor_in_less_memory():
    model, y = network(1, width=50), X_VAL[:, 0]
    rows = torch.randn(40_000, 6)
    settings = LLBoostRegressor(rank=3, gamma=1.0)
    tracemalloc.start()
    boosted, booster = boost_model(model, (rows, None), (X_VAL, y), booster=settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 50 * 4 / 3

    old, new = (extract_features(model, (part, None))[0] for part in (rows, X_VAL))
    hoarded = settings.set_params(estimator=booster.estimator, protect=old).fit(new, y)
    assert hoarded.perturbation_.any()
    assert_allclose(booster.perturbation_, hoarded.perturbation_, atol=1e-3)
    drift = (run(boosted, rows) - run(model, rows)).abs().max().item()
    assert booster.train_drift_ == pytest.approx(drift, rel=1e-3)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*quantiz:UserWarning"
)
@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (
            lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Linear(3, 3)),
            {},
            "per token",
        ),
        (lambda: torch.ao.quantization.quantize_dynamic(network()), {}, "Quantised"),
        (lambda: network(3, nn.ReLU(inplace=True)), {}, "not this layer's"),
        (network, {"layer": "0"}, "not this layer's"),
        (network, {"layer": "head"}, r"\['0', '4'\]"),
        (lambda: network(1, nn.Sigmoid()), {}, "ends in a sigmoid"),
        (lambda: network(2), {}, "unknown to the head"),
        (
            network,
            {"booster": LLBoostClassifier(protect=X)},
            "without estimator or protect",
        ),
        (network, {"val_data": (X_VAL, None)}, "needs labels"),
        (network, {"val_data": (X_VAL, Y)}, "inconsistent"),
        (network, {"train_data": (X[:0], None)}, "is empty"),
        (network, {"train_data": (X * np.nan, None)}, "NaN"),
        (network, {"train_data": X}, "DataLoader, a Dataset or a tuple"),
    ],
)
def test_refusals_give_the_reason_and_leave_the_model_alone(build, arguments, message):
    model = build().train()
    with pytest.raises(ValueError, match=message):
        boost_model(
            model, **{"train_data": (X, Y), "val_data": (X_VAL, Y_VAL)} | arguments
        )
    assert all(m.training and not m._forward_hooks for m in model.modules())


def image_model():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[48], depths=[1], num_labels=2
    )
    pixels = torch.randn(130, 3, 16, 16) + torch.randn(130, 3, 1, 1)
    labels = (pixels[:, 0].mean((1, 2)) > 0).long()
    return (
        transformers.ResNetForImageClassification(config),
        {"pixel_values": pixels},
        labels,
    )


def text_model():
    config = transformers.DistilBertConfig(
        vocab_size=9,
        dim=48,
        hidden_dim=16,
        n_layers=1,
        n_heads=2,
        initializer_range=0.2,
    )
    ids = torch.randint(1, 9, (130, 5))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return (
        transformers.DistilBertForSequenceClassification(config),
        inputs,
        ids[:, 0] % 2,
    )


@pytest.mark.parametrize("build", [image_model, text_model])
def test_transformers_models_survive_a_save_and_reload(build, tmp_path):
    torch.manual_seed(0)
    model, inputs, labels = build()
    old, new = (
        {k: v[rows] for k, v in inputs.items()} for rows in (slice(10), slice(10, None))
    )
    boosted, booster = boost_model(
        model, StackDataset(**old), StackDataset(**new, labels=labels[10:])
    )
    boosted.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)

    assert all(key.startswith("classifier") for key in changed(model, reloaded))
    assert_allclose(run(reloaded, **old), run(model, **old), atol=1e-4)
    accuracy = np.mean((run(reloaded, **new).argmax(1) == labels[10:]).numpy())
    assert accuracy == booster.best_score_ > booster.baseline_score_


def test_a_skorch_head_takes_named_inputs():
    net = NeuralNetClassifier(ByName, criterion=nn.CrossEntropyLoss).initialize()
    model = LLBoostClassifier(FrozenEstimator(net), protect={"input": X})
    model.fit({"input": X_VAL}, Y_VAL)
    assert model.score({"input": X_VAL}, Y_VAL) == model.best_score_ > 0.6
    assert_array_equal(model.predict({"input": X}), net.predict({"input": X}))


def test_a_skorch_head_needs_a_plain_last_layer():
    module = network()
    module[4].register_forward_hook(lambda layer, inputs, scores: 2 * scores)
    net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()
    with pytest.raises(ValueError, match=r"tied or not affine \(see skboost.nn"):
        LLBoostClassifier(FrozenEstimator(net), protect=X).fit(X_VAL, Y_VAL)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_mlps_are_heads(kind, activation):
    data = make_data(kind, n_val=200, n_features=6)
    mlp = MLPRegressor if data.y.dtype.kind == "f" else MLPClassifier
    mlp = mlp(
        hidden_layer_sizes=(30, 60), activation=activation, max_iter=5, random_state=0
    )
    head = make_pipeline(StandardScaler(), mlp).fit(data.X, data.y)
    before = pickle.dumps(head)
    model = boost(head, data)
    assert pickle.dumps(head) == before
    assert type(model.estimator_[-1]) is type(mlp)
    assert_allclose(outputs(model, data.X), outputs(head, data.X), atol=1e-9)
    assert (
        model.score(data.X_test, data.y_test)
        > head.score(data.X_test, data.y_test) + 0.1
    )


@pytest.mark.parametrize(
    ("kind", "wrapper", "module"),
    [
        ("multiclass", NeuralNetClassifier, lambda: network(3, nn.Softmax(1))),
        ("binary", NeuralNetBinaryClassifier, lambda: network(1)),
        ("multi-output", NeuralNetRegressor, network),
    ],
)
def test_skorch_nets_are_heads(kind, wrapper, module):
    data = make_data(kind, n_val=200, n_features=6)
    single, y = (
        data.map_rows(np.float32),
        data.y if kind == "multiclass" else np.float32(data.y),
    )
    net = wrapper(module, max_epochs=2, train_split=None, verbose=0).fit(single.X, y)
    original, state = copy.deepcopy(net.module_), torch.get_rng_state()
    model = boost(net, data)  # in float64, which skorch itself would refuse

    assert torch.equal(torch.get_rng_state(), state)
    assert changed(original, net.module_) == set()
    assert changed(original, model.estimator_.module_) == {"4.weight", "4.bias"}
    assert_allclose(outputs(model, data.X), outputs(net, single.X), atol=1e-4)
    assert (
        model.score(data.X_test, data.y_test)
        > net.score(single.X_test, data.y_test) + 0.1
    )
    with pytest.raises(ValueError, match="FrozenEstimator"):
        type(model)(wrapper(module)).fit(single.X, y)

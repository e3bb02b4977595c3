"""skboost.nn takes networks and their data as people hold them."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from problems import drifted_classes
from sklearn.base import is_classifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost._torch import reading
from skboost.exceptions import ConflictError
from skboost.nn import boost_model, extract_features

GENERATOR = torch.Generator().manual_seed(0)
X, MORE = torch.randn(2, 300, 8, generator=GENERATOR)
Y = X[:, :3].argmax(dim=1)
IDS = torch.randint(1, 12, (160, 6), generator=GENERATOR)
MASK = (torch.arange(6) < torch.randint(2, 7, (160, 1), generator=GENERATOR)).long()
OLD, NEW = (X[:15], None), (X[15:], Y[15:])
SIZES = {
    "vocab_size": 12,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def mlp(n_outputs=3, width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, n_outputs))


def bert(kind=transformers.BertForSequenceClassification, **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        **SIZES, intermediate_size=16, initializer_range=0.2, **settings
    )
    return kind(config).eval()


def texts(rows):
    return {"input_ids": (IDS * MASK)[rows], "attention_mask": MASK[rows]}


def accuracy(scores, y):
    return (scores.argmax(dim=-1) == y).float().mean()


def check(model, boosted, run=lambda model, rows: model(X[rows])):
    assert_allclose(*(run(m, slice(15)).detach() for m in (boosted, model)), atol=1e-4)
    assert accuracy(run(boosted, slice(15, None)), Y[15:]) > 0.65


def test_rows_of_zeros_and_ones_are_classes_or_labels():
    one_hot = boost_model(mlp(), OLD, (X[15:], nn.functional.one_hot(Y[15:]).float()))[
        1
    ]
    assert_allclose(one_hot.coef_, boost_model(mlp(), OLD, NEW)[1].coef_)
    model, labels = mlp(width=12), (X[:, :3] > 0).float()
    boosted, booster = boost_model(model, (X[:30], None), (X[30:], labels[30:]))
    assert (booster.preserve_, booster.n_flips_) == ("labels", 0)
    assert torch.equal(boosted(X[:30]) > 0, model(X[:30]) > 0)
    before, after = (((m(X) > 0) == labels).float().mean() for m in (model, boosted))
    assert after > before


@pytest.mark.parametrize(
    ("problem", "y", "shape"),
    [
        ("regression", (IDS[:, :1] > 5).float(), None),
        ("multi_label_classification", nn.functional.one_hot(IDS[:, 0] % 3), (150, 3)),
    ],
)
def test_a_configs_problem_type_is_believed(problem, y, shape):
    model = bert(num_labels=y.shape[1], problem_type=problem)
    new = texts(slice(10, None)), y[10:]
    _, booster = boost_model(model, (texts(slice(10)), None), new)
    assert is_classifier(booster) == (shape is not None)
    assert booster.predict(extract_features(model, new)[0]).shape == (shape or (150, 1))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, first, second=None):
        return self.body(first if second is None else first + 0.2 * second)


@pytest.mark.parametrize("labels", [(), (Y[:15],)])
def test_protected_batches_have_the_inputs_of_the_new_ones(labels):
    model, new = Pair(), TensorDataset(X[15:], MORE[15:], Y[15:])
    boosted, _ = boost_model(model, TensorDataset(X[:15], MORE[:15], *labels), new)
    check(model, boosted, lambda model, rows: model(X[rows], MORE[rows]))
    with pytest.raises(ValueError, match="same inputs"):
        boost_model(model, TensorDataset(X[:15]), new)


class Whole(Pair):
    def forward(self, batch):
        return self.body(batch["x"] if isinstance(batch, dict) else batch[0])


@pytest.mark.parametrize(
    "sample",
    [
        lambda x, y: {"x": x, "label": y},
        lambda x, y: {"x": x, "labels": y, "note": "text"},
        lambda x, y: (x, y),
    ],
)
def test_a_forward_may_take_the_whole_batch(sample):
    model, samples = Whole(), list(map(sample, X, Y))
    boosted, _ = boost_model(
        model, DataLoader(samples[:15], 8), DataLoader(samples[15:], 50)
    )
    check(model.body, boosted.body)


def with_own_forward():
    model = mlp()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_in_place():
    model = mlp()
    model.compile(backend="eager")
    return model


def after_training():
    model = mlp()
    nn.utils.weight_norm(model[0])
    model.losses = {"last": [model(X).sum()]}
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        with_own_forward,
        compiled_in_place,
        lambda: torch.compile(mlp(), backend="eager"),
        lambda: nn.DataParallel(mlp()),
        after_training,
    ],
)
def test_models_as_training_leaves_them(build):
    model = build()
    model(X)
    boosted, _ = boost_model(model, OLD, NEW)
    check(mlp(), boosted)
    assert_allclose(model(X).detach(), mlp()(X).detach(), atol=1e-6)


def doubling():
    model = mlp()
    plain = model.forward
    model.forward = lambda x: plain(2 * x)
    return model


def lora(**settings):
    return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, **settings)).eval()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (doubling, "forward that was set on the instance"),
        (lambda: torch.jit.script(mlp()), "TorchScript.*script that again"),
        (lambda: mlp().to("meta"), "offloaded.*without device_map"),
        (lambda: lora(target_modules=["2"]), "LoRA.*merge_and_unload"),
    ],
)
def test_what_cannot_be_boosted_gets_the_way_out(build, message):
    with pytest.raises(ValueError, match=message):
        boost_model(build(), OLD, NEW)


@pytest.mark.filterwarnings("ignore:Could not find a config")
@pytest.mark.parametrize("saved", [None, ["2"]])
def test_a_saved_adapter_holds_the_patch(saved, tmp_path):
    model = lora(target_modules=["0"], modules_to_save=saved)
    boosted, _ = boost_model(model, OLD, NEW)
    assert model.active_peft_config.modules_to_save == saved
    assert boosted.active_peft_config.modules_to_save == ["2"]
    boosted.save_pretrained(tmp_path)
    check(mlp(), peft.PeftModel.from_pretrained(mlp(), tmp_path))
    check(mlp(), boosted.merge_and_unload())


def test_a_name_that_peft_would_load_into_another_module_is_refused():
    nested = nn.Sequential(mlp(64), nn.Tanh(), nn.Linear(64, 3))
    model = peft.get_peft_model(nested, peft.LoraConfig(target_modules=["0.0"]))
    with pytest.raises(ValueError, match=r"module '2'.*merge_and_unload"):
        boost_model(model, OLD, NEW)


def test_one_label_a_token():
    model = bert(transformers.BertForTokenClassification, num_labels=3)
    labels = torch.where((MASK == 1) & (torch.arange(6) != 1), IDS % 3, -100)
    old, new = (texts(slice(3)), labels[:3]), (texts(slice(3, None)), labels[3:])
    boosted, booster = boost_model(model, old, new, must_fix=np.arange(157) == 0)

    assert booster.rank_ == MASK[:3].sum()  # unlabelled tokens too, but no padding
    before, after = (m(**texts(slice(None))).logits.detach() for m in (model, boosted))
    assert_allclose(after[:3][MASK[:3] == 1], before[:3][MASK[:3] == 1], atol=1e-4)
    known = labels != -100
    assert accuracy(after[3][known[3]], labels[3][known[3]]) == 1
    assert booster.best_score_ == pytest.approx(
        accuracy(after[3:][known[3:]], labels[3:][known[3:]])
    )
    assert booster.best_score_ > 0.8


@pytest.mark.parametrize("n_padded", [0, 2])
def test_a_prompt_tuned_taggers_virtual_tokens_have_no_label(n_padded):
    base = bert(transformers.BertForTokenClassification, num_labels=3)
    config = peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=2)
    model, inputs = peft.get_peft_model(base, config).eval(), texts(slice(9))
    labels = nn.functional.pad(IDS[:9] % 3, (n_padded, 0), value=-100)
    features, y = extract_features(model, (inputs, labels))
    real = MASK[:9] == 1
    assert y.tolist() == (IDS[:9] % 3)[real].tolist()
    scores = base.classifier(torch.tensor(features))
    torch.testing.assert_close(scores, model(**inputs).logits[:, 2:][real])


def test_a_decoder_classifies_by_its_last_real_token():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **SIZES, pad_token_id=0, bos_token_id=1, eos_token_id=1
    )
    model = transformers.GPT2ForSequenceClassification(config).eval()
    y = IDS[torch.arange(160), MASK.sum(dim=1) - 1] % 2
    boosted, _ = boost_model(
        model, (texts(slice(8)), None), (texts(slice(8, None)), y[8:])
    )
    before, after = (m(**texts(slice(None))).logits.detach() for m in (model, boosted))
    assert_allclose(after[:8], before[:8], atol=1e-4)
    assert accuracy(after, y) > 0.8


def test_a_new_label_survives_a_save_and_reload(tmp_path):
    model, y = bert(id2label={0: "no", 1: "yes"}), IDS[:, 0] % 3
    old, new = texts(slice(10)), (texts(slice(10, None)), y[10:])
    settings = LLBoostClassifier(new_classes="add")
    boost_model(model, (old, None), new, booster=settings)[0].save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)

    assert reloaded.config.id2label == {0: "no", 1: "yes", 2: "LABEL_2"}
    assert model.config.num_labels == model.classifier.out_features == 2
    assert torch.equal(*(m(**old).logits.argmax(dim=1) for m in (model, reloaded)))
    assert accuracy(reloaded(**new[0], labels=y[10:]).logits, y[10:]) > 0.7
    with pytest.raises(ValueError, match="go on counting"):
        boost_model(model, (old, None), (new[0], 2 * y[10:] ** 2), booster=settings)


def test_must_fix_and_max_drift_hold_on_the_torch_model():
    model, y = mlp(1), X[:, :1]
    settings, mask = LLBoostRegressor(max_drift=0.5), np.arange(200) == 4
    boosted, _ = boost_model(
        model, (X[:100], None), (X[100:], y[100:]), booster=settings, must_fix=mask
    )
    assert 0.49 < (boosted(X[:100]) - model(X[:100])).abs().max() <= 0.5
    assert boosted(X[104]).item() == pytest.approx(y[104].item(), abs=1e-4)

    model = mlp()
    other = (model(X[7:8]).argmax(dim=1) + 1) % 3
    with pytest.raises(ConflictError) as caught:
        boost_model(model, OLD, (X[7:8], other), must_fix=True)
    assert caught.value.protected_rows.tolist() == [7]


def test_a_saturated_unit_does_not_make_a_fix_too_large_for_float32():
    torch.manual_seed(2)
    sizes = SIZES | {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, initializer_range=0.5, num_labels=3)
    model = transformers.BertForSequenceClassification(config).eval()
    old, new = torch.randint(1, 50, (43, 8)).split([3, 40])[::-1]
    y = (model(new).logits.argmax(dim=1) + 1) % 3
    boosted, booster = boost_model(model, (old, None), (new, y), must_fix=True)
    assert torch.equal(boosted(new).logits.argmax(dim=1), y)
    assert torch.equal(*(m(old).logits.argmax(dim=1) for m in (model, boosted)))
    assert booster.gamma_ < 10


def in_int8(model):
    """Round the last layer's weights to 255 levels, as quantising does."""
    model, weight = copy.deepcopy(model), model[-1].weight.detach()
    step = weight.abs().max() / 127
    model[-1].weight.data = (weight / step).round().to(torch.int8) * step
    return model


def test_a_margin_lets_fixes_survive_int8():
    model, y = mlp(width=256), Y[200:]
    wrong = model(X[200:]).argmax(dim=1) != y
    new, lost = (X[200:][wrong][:40], y[wrong][:40]), []
    for margin in (0.0, 0.3):
        settings = LLBoostClassifier(margin=margin, gamma=1e3)
        boosted, _ = boost_model(
            model, (X[:60], None), new, booster=settings, must_fix=True
        )
        assert accuracy(boosted(new[0]), new[1]) == 1
        lost.append(1 - accuracy(in_int8(boosted)(new[0]), new[1]))
    assert lost[0] > 0.1
    assert lost[1] == 0


def test_features_that_do_not_fit_go_to_a_file(monkeypatch):
    head, old, new, _ = drifted_classes(5, 4000)
    model = nn.Linear(20, 5)
    model.weight.data, model.bias.data = (
        torch.tensor(head.estimator.coef_),
        torch.zeros(5),
    )
    expected, _ = boost_model(model, (old, None), new)
    monkeypatch.setattr(reading, "MEMORY_SHARE", 1e-9)
    rows = reading.LayerReader(model).store([torch.tensor(old)])
    assert isinstance(rows.features, np.memmap)
    boosted, booster = boost_model(model, (old, None), new)
    assert (booster.status_, booster.n_flips_) == ("boosted", 0)
    torch.testing.assert_close(boosted.weight, expected.weight, atol=1e-2, rtol=0)

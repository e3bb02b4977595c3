"""The returned copy keeps its promises when it is run, or the call raises."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost._torch import training
from skboost.nn import boost_model

# The new rows lie apart from the protected ones, and follow a rule of their own.
OLD, NEW = torch.randn(2, 400, 8, generator=torch.Generator().manual_seed(0))
OLD[:, 3:] *= 0.05
NEW[:, :3] *= 0.05
Y = NEW[:, 3:6].argmax(dim=1)
FEW, LEARNED = (OLD[:10], None), (NEW[:150], Y[:150])


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(training, "MOST_CHECKS", 4)


def network(last=nn.Linear, width=32, n_outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), last(width, n_outputs))


def accuracy(model, dtype=torch.float):
    return (model(NEW[150:].to(dtype)).argmax(dim=1) == Y[150:]).float().mean()


def check_report(model, patched, booster, old):
    before, after = model(old).float(), patched(old).float()
    assert torch.equal(after.argmax(dim=1), before.argmax(dim=1))
    assert (booster.status_, booster.n_flips_) == ("boosted", 0)
    drift = (after[:, : before.shape[1]] - before).abs().max().item()
    assert booster.train_drift_ == pytest.approx(drift, abs=1e-5)


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * functional.normalize(x) @ functional.normalize(self.weight).T


class Clipped(nn.Linear):
    def forward(self, x):
        self.weight.data.copy_(self.weight.data.renorm(2, 0, 0.7))
        return super().forward(x)


def hooked(*sizes):
    layer = nn.Linear(*sizes)
    layer.register_forward_hook(lambda layer, inputs, scores: 3 * scores)
    return layer


class ReadsItsHead(nn.Module):
    """Its body uses the last layer's weights, for rows that reach ``threshold``."""

    def __init__(self, threshold=0.0):
        super().__init__()
        self.net, self.threshold = network(), threshold

    def forward(self, x):
        used = x.abs().amax(dim=1, keepdim=True) >= self.threshold
        return self.net[2](self.net[:2](x) + used * x[:, 5:] @ self.net[2].weight)


def twice():
    layer = network(width=8, n_outputs=8)[2]
    return nn.Sequential(layer, nn.Tanh(), layer)


@pytest.mark.parametrize(
    "build",
    [
        ReadsItsHead,
        twice,
        lambda: network(Cosine),
        lambda: network(Clipped),
        lambda: network(hooked),
        lambda: network(
            lambda *n: nn.utils.parametrizations.weight_norm(nn.Linear(*n))
        ),
    ],
)
def test_a_last_layer_that_is_not_plain_is_trained(build):
    model = build()
    patched, booster = boost_model(model, FEW, LEARNED)
    served = build()
    torch.testing.assert_close(model.state_dict(), served.state_dict(), atol=0, rtol=0)
    served.load_state_dict(patched.state_dict())
    check_report(model, served, booster, FEW[0])
    assert accuracy(served) > accuracy(model) + 0.2
    right = served(LEARNED[0]).argmax(dim=1) == LEARNED[1]
    assert booster.best_score_ == pytest.approx(right.float().mean().item())
    assert (booster.preserve_, booster.unfrozen_) == ("labels", ())


def test_a_plain_subclass_and_a_hook_on_the_inputs_keep_outputs():
    model = network(type("Head", (nn.Linear,), {}))
    model[2].register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    patched, booster = boost_model(model, FEW, LEARNED)
    check_report(model, patched, booster, FEW[0])
    assert booster.train_drift_ < 1e-4


def test_gamma_bounds_the_step_of_a_layer_that_is_not_affine():
    model, settings = network(Cosine), LLBoostClassifier(gamma=0.3)
    patched, _ = boost_model(model, FEW, LEARNED, booster=settings)
    assert 0.2 < (patched[2].weight - model[2].weight).norm() <= 0.3 + 1e-6


def test_what_training_cannot_give_is_refused_with_the_cause():
    with pytest.raises(ValueError, match=r"tied to another use.*too few"):
        boost_model(twice(), FEW, (NEW[:9], Y[:9]))
    with pytest.raises(ValueError, match=r"more than an affine map.*max_drift"):
        boost_model(network(hooked), FEW, (NEW, NEW[:, :3]))


def test_what_the_first_batch_does_not_show_is_found_on_the_copy():
    new = torch.cat([NEW[:149], 9 * NEW[149:150]]), Y[:150]
    with pytest.raises(ValueError, match="scores that the solver meant"):
        boost_model(ReadsItsHead(threshold=6.0), FEW, new)
    clamped = network().append(nn.Hardtanh(-2, 2))
    with pytest.raises(ValueError, match="Remove what follows it"):
        boost_model(clamped, FEW, LEARNED)


def test_a_last_batch_of_one_may_be_squeezed():
    model = network()
    model.register_forward_hook(lambda model, inputs, output: output.squeeze())
    patched, booster = boost_model(model, FEW, (NEW[:129], Y[:129]))
    check_report(model, patched, booster, FEW[0])


@pytest.mark.parametrize(
    "settings", [{}, {"gamma": 3.0}, {"max_drift": 0.5}, {"new_classes": "add"}]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_labels(dtype, settings):
    n_outputs = 2 if "new_classes" in settings else 3
    model, old = network(width=128, n_outputs=n_outputs).to(dtype), OLD[:100].to(dtype)
    booster = LLBoostClassifier(**settings)
    patched, booster = boost_model(model, (old, None), LEARNED, booster=booster)
    check_report(model, patched, booster, old)
    assert (booster.preserve_, booster.preserve) == ("labels", "auto")
    assert accuracy(patched, dtype) > 0.7
    assert booster.train_drift_ <= settings.get("max_drift", torch.inf)
    assert booster.gamma_ <= 1.01 * settings.get("gamma", torch.inf)


def test_half_precision_cannot_keep_outputs():
    model, new = network(n_outputs=1).bfloat16(), (NEW, NEW[:, 3:4])
    with pytest.raises(ValueError, match=r"bfloat16.*moves an output by.*max_drift"):
        boost_model(model, FEW, new)
    patched, _ = boost_model(model, FEW, new, booster=LLBoostRegressor(max_drift=0.1))
    old = FEW[0].bfloat16()
    assert (patched(old) - model(old)).abs().max() <= 0.1


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_around_the_call_or_inside_the_model(inside):
    model = Mixed(*network()) if inside else network()
    original = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        patched, booster = boost_model(model, (OLD, None), LEARNED)
        check_report(original, patched, booster, OLD)
        assert accuracy(patched) > 0.7

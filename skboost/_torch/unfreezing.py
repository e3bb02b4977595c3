"""Which weights ``unfreeze`` names, and the settings that cannot go with it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from sklearn.base import is_classifier
from torch import nn

from skboost._llboost.models.torch_layer import LastLayer


def check_names(model: nn.Module, unfreeze: Any) -> tuple[str, ...]:
    """Return the names, each of which is that of a module with weights."""
    several = isinstance(unfreeze, Iterable) and not isinstance(unfreeze, str)
    names = list(unfreeze) if several else [unfreeze]
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [name for name, module in modules.items() if _weights(module)]
    for name in names:
        if not isinstance(name, str):
            raise ValueError(
                f"unfreeze takes names from model.named_modules(), not {name!r:.40}."
            )
        if name in modules and name not in known:
            raise ValueError(f"The module {name!r} has no weights to train.")
        if name not in known:
            endings = [each for each in known if each.endswith(f".{name}")]
            near = endings[-5:] or get_close_matches(name, known, 5, 0.4) or known[-5:]
            raise ValueError(
                f"The model has no module {name!r} to unfreeze. The nearest names in "
                f"model.named_modules() are {near}."
            )
    return tuple(dict.fromkeys(names))


def why_trained(last: LastLayer) -> str:
    """Begin a message with the reason that there is training, and not just a solver."""
    if last.is_plain:
        return "With unfreeze,"
    cause = "is tied to another use" if last.is_affine else "is more than an affine map"
    return f"The last layer {cause}, so it has to be trained. In training,"


def check_settings(booster: Any, last: LastLayer) -> None:
    """Refuse what only a plain last layer on unchanged features can promise."""
    keeps_labels = is_classifier(booster) and booster.preserve != "outputs"
    if booster.max_drift == 0 or not (keeps_labels or booster.max_drift):
        labels = 'keep labels with preserve="labels", or ' * is_classifier(booster)
        raise ValueError(
            f"{why_trained(last)} protected outputs cannot stay as they are. You can "
            f"{labels}give booster={type(booster).__name__}(max_drift=...) above 0."
        )
    if booster.rank is not None or booster.gamma == 0 or booster.solver != "convex":
        raise ValueError(
            f"{why_trained(last)} rank, solver and gamma=0 have no meaning: they "
            "describe a step of a plain last layer alone. Leave them out."
        )
    if getattr(booster, "new_classes", "error") != "error":
        raise ValueError(
            f"{why_trained(last)} no class can be added. Add them first, with a patch "
            "of a plain last layer."
        )


def named_weights(model: nn.Module, names: Iterable[str]) -> list[nn.Parameter]:
    """Return those modules' weights; in a PEFT model, those that its adapters save."""
    saved, modules = adapter_weights(model), map(model.get_submodule, names)
    owned = map(_weights, modules)
    return [w for own in owned for w in [w for w in own if w in saved] or own]


def adapter_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of PEFT adapters, which have an adapter's name in theirs."""
    adapters = {a for m in model.modules() for a in getattr(m, "peft_config", ())}
    return {w for key, w in model.named_parameters() if adapters & set(key.split("."))}


@contextmanager
def training_only(model: nn.Module, weights: list[nn.Parameter]) -> Iterator[None]:
    """Let gradients reach only these weights, and then restore the flags."""
    flags, chosen = {w: w.requires_grad for w in model.parameters()}, set(weights)
    for weight in flags:
        weight.requires_grad_(weight in chosen)
    # cuDNN takes a recurrent layer's gradients only in training mode.
    recurrent = {m: m.dropout for m in model.modules() if isinstance(m, nn.RNNBase)}
    for module in recurrent:
        module.training, module.dropout = True, 0.0
    try:
        yield
    finally:
        for module, dropout in recurrent.items():
            module.training, module.dropout = False, dropout
        for weight, flag in flags.items():
            weight.requires_grad_(flag)


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]

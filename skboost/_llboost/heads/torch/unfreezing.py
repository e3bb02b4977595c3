"""Which weights ``unfreeze`` names, and the settings that cannot go with it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from sklearn.base import is_classifier
from torch import nn

from skboost._warnings import warn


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


def check_settings(booster: Any) -> None:
    """Refuse what only a last layer on unchanged features can promise."""
    keeps_labels = is_classifier(booster) and booster.preserve != "outputs"
    if booster.max_drift == 0 or not (keeps_labels or booster.max_drift):
        labels = 'keep labels with preserve="labels", ' * is_classifier(booster)
        raise ValueError(
            f"With unfreeze, protected outputs cannot stay as they are. Either {labels}"
            f"give booster={type(booster).__name__}(max_drift=...) above 0, or leave "
            "unfreeze out."
        )
    if (
        booster.rank is not None
        or booster.gamma != "auto"
        or booster.solver != "convex"
    ):
        raise ValueError(
            "rank, gamma and solver describe a step of the last layer alone. Leave "
            "them out, or leave unfreeze out."
        )
    if getattr(booster, "new_classes", "error") != "error":
        raise ValueError(
            "unfreeze cannot add classes. Add them first, with a patch of the last "
            "layer, and then give its result to boost_model with unfreeze."
        )


def named_weights(model: nn.Module, names: tuple[str, ...]) -> list[nn.Parameter]:
    """Return those modules' weights; in a PEFT model, those of their adapters."""
    adapters = set(getattr(model, "peft_config", ()))
    saved = {
        id(w) for key, w in model.named_parameters() if adapters & set(key.split("."))
    }
    weights = []
    for name in names:
        own = _weights(model.get_submodule(name))
        weights += [w for w in own if id(w) in saved] or own
        if adapters and not any(id(w) in saved for w in own):
            warn(
                f"The module {name!r} has no adapter, so save_pretrained would lose "
                "its changes. Call merge_and_unload(), and save the whole model."
            )
    return weights


def warn_if_not_saved(model: nn.Module, last: str) -> None:
    """Warn if saving a PEFT model would lose the patch of its last layer."""
    if hasattr(model, "peft_config") and "modules_to_save" not in last:
        warn(
            "save_pretrained writes only a PEFT model's adapter, and would lose the "
            f"boost of the layer {last.removeprefix('base_model.model.')!r}. List that "
            "layer in the config's modules_to_save, or call merge_and_unload() and "
            "save the whole model."
        )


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
    yield
    for module, dropout in recurrent.items():
        module.training, module.dropout = False, dropout
    for weight, flag in flags.items():
        weight.requires_grad_(flag)


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]

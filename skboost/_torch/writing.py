"""The copy of a model that takes the patch."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn

from skboost._llboost.models.torch_layer import LastLayer, drop_shared_forwards
from skboost._torch.batches import Batch
from skboost._torch.reading import Reader
from skboost._torch.unfreezing import adapter_weights
from skboost._utils.backend import HostArray


def prepare_copy(
    original: Reader, twin: nn.Module, names: Iterable[str], batch: Batch
) -> Reader:
    """Make a deep copy ready for a patch of these modules and of its last layer.

    Return its reader. Both readers then know whether that layer is plain.
    """
    drop_shared_forwards(twin, original.model)
    for name in sorted(names):
        _save_with_adapter(twin, name)
    name = _save_with_adapter(twin, original.last.name)
    layer: Any = twin.get_submodule(name)
    last = replace(original.last, name=name, layer=layer)
    reader = copy.copy(original)
    reader.model, reader.last = twin, last.probed(partial(batch.run, twin))
    original.last = replace(original.last, is_affine=reader.last.is_affine)
    return reader


def _save_with_adapter(model: nn.Module, name: str) -> str:
    """Put a module in a PEFT model's ``modules_to_save``, unless it has an adapter.

    ``save_pretrained`` writes nothing else. PEFT wraps such a module, and runs a copy
    of it while the adapter is active. Return the name of the module that runs.
    """
    module = model.get_submodule(name)
    owner: Any = next((m for m in model.modules() if hasattr(m, "peft_config")), None)
    if owner is None or adapter_weights(model) & set(module.parameters()):
        return name
    base = getattr(owner, "get_base_model", lambda: owner)()
    keys = {each: key for key, each in base.named_modules()}
    if (key := keys.get(module)) is None:  # it is no part of what PEFT saves
        return name
    # On loading, PEFT takes every module that has this name somewhere in its own.
    if any(f".{key}." in f".{other}."[1:] for other in keys.values()):
        raise ValueError(
            f"PEFT could not save a patch of the module {key!r}, for other modules "
            "have that name too. Call merge_and_unload() first."
        )
    wrapper = import_module("peft.utils").ModulesToSaveWrapper
    active = getattr(owner, "active_adapters", list(owner.peft_config))
    adapter = (active() if callable(active) else active)[0]
    parent, _, child = key.rpartition(".")
    setattr(base.get_submodule(parent), child, wrapper(module, adapter).eval())
    config = owner.peft_config[adapter]
    config.modules_to_save = [*(config.modules_to_save or ()), key]
    return f"{name}.modules_to_save.{adapter}"


def grow(model: nn.Module, last: LastLayer, classes: HostArray) -> None:
    """Give the copy's layer, and its config if it has one, an output for each class."""
    n_classes = len(classes)
    if classes.tolist() != list(range(n_classes)) or last.link == "sigmoid":
        raise ValueError(
            f"The layer cannot grow to the classes {classes.tolist()}. New labels must "
            "go on counting from its last output, and the model must not end in a "
            "sigmoid."
        )
    layer = last.layer
    n_old, layer.out_features = layer.out_features, n_classes
    for name, old in list(layer.named_parameters()):
        grown = old.new_zeros(n_classes, *old.shape[1:])
        setattr(layer, name, nn.Parameter(grown, old.requires_grad))
    for module in model.modules():
        if vars(module).get("num_labels") == n_old:
            module.num_labels = n_classes  # type: ignore[assignment]
        config = vars(module).get("config")
        if len(names := getattr(config, "id2label", None) or {}) == n_old:
            assert config is not None
            names = names if n_old > 1 else {}
            config.id2label = {i: names.get(i, f"LABEL_{i}") for i in range(n_classes)}
            config.label2id = {name: i for i, name in config.id2label.items()}

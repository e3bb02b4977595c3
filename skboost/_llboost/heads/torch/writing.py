"""The copy of a model that takes the patch."""

import copy
from dataclasses import replace

import numpy as np
from torch import nn

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.heads.torch.copies import copy_with, drop_shared_forwards
from skboost._llboost.heads.torch.last_layer import LastLayer
from skboost._llboost.heads.torch.reading import Reader
from skboost._llboost.heads.torch.request import Request


def copy_of(request: Request, classes: HostArray | None = None) -> Reader:
    """Return a reader of a copy of the model, with an output for any added classes."""
    original, reader = request.original, copy.copy(request.original)
    last, reader.model = original.last, copy_with(original.model, original.model)
    rerouted = drop_shared_forwards(reader.model, original.model)
    layer = reader.model.get_submodule(last.name)
    assert isinstance(layer, nn.Linear)
    reader.last = replace(last, layer=layer)
    if rerouted:
        _check_same_features(request, reader)
    if classes is not None and len(classes) > max(2, layer.out_features):
        _grow(reader.model, last, classes)
    return reader


def _check_same_features(request: Request, reader: Reader) -> None:
    for batch in reader.batches(request.protected.data, "protected"):
        old, new = (
            r.read(batch, "protected").features for r in (request.original, reader)
        )
        if old.shape != new.shape or np.abs(old - new).max() > 1e-4 * np.abs(old).max():
            raise ValueError(
                "The model has a forward that was set on the instance, which a copy "
                "cannot use, and which does more than its class's. Put that code in a "
                "subclass or in a wrapping nn.Module."
            )


def _grow(model: nn.Module, last: LastLayer, classes: HostArray) -> None:
    """Give the copy's layer, and its config if it has one, an output for each class."""
    n_classes = len(classes)
    if classes.tolist() != list(range(n_classes)) or last.link == "sigmoid":
        raise ValueError(
            f"The layer cannot grow to the classes {classes.tolist()}. New labels must "
            "go on counting from its last output, and the model must not end in a "
            "sigmoid."
        )
    layer = model.get_submodule(last.name)
    n_old, layer.out_features = layer.out_features, n_classes  # type: ignore[assignment]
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

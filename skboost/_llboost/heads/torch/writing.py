"""The copy of a model that holds the boosted layer, and the check of that copy."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from skboost._llboost.arrays.backend import HostArray, to_host
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.constraints.findings import check_outputs
from skboost._llboost.heads.torch.copies import copy_with, drop_shared_forwards
from skboost._llboost.heads.torch.last_layer import LastLayer
from skboost._llboost.heads.torch.reading import LayerRows, Reader
from skboost._llboost.links.base import DecisionLink, Link
from skboost._warnings import warn
from skboost.exceptions import ConflictError

# Outputs count as unchanged within this share of the largest: float32's rounding.
ROUNDING = 1e-4


class Boosted:
    """A copy of the reader's model, whose last layer has the booster's weights."""

    def __init__(self, original: Reader, booster: Any, link: Link) -> None:
        self.original, self.booster, self.link = original, booster, link
        last, n_classes = original.last, len(getattr(booster, "classes_", ()))
        self.model = copy_with(original.model, original.model)
        self._rerouted = drop_shared_forwards(self.model, original.model)
        self._grown = n_classes > max(2, last.layer.out_features)
        if self._grown:
            _grow(self.model, last, booster.classes_)
        layer = last.write(self.model, booster.coef_, booster.intercept_)
        self.reader = Reader(self.model, last.name)
        self.reader.unpack, self.reader.last = (
            original.unpack,
            replace(last, layer=layer),
        )
        if hasattr(self.model, "peft_config") and "modules_to_save" not in last.name:
            name = last.name.removeprefix("base_model.model.")
            warn(
                f"save_pretrained writes only a PEFT model's adapter, and would lose "
                f"the boost of the layer {name!r}. List that layer in the config's "
                "modules_to_save, or call merge_and_unload() and save the whole model."
            )

    def check_protected(self, data: Iterable[Any]) -> None:
        """Run the copy on the real batches, and put what it does in the booster."""
        booster, largest = self.booster, [0.0]

        def blocks() -> Iterable[tuple[Outputs, Outputs]]:
            for batch in self.reader.batches(data, "check"):
                rows = self.reader.read(batch, "protected")
                if self._rerouted:
                    old = self.original.read(batch, "protected")
                    _check_same_features(old.features, rows.features)
                layer = self.original.last.layer
                before = to_host(layer(torch.tensor(rows.features).to(layer.weight)))
                if len(before):
                    largest.append(float(np.abs(before).max()))
                    yield self._comparable(before.T, rows.scores.T)

        found = check_outputs(blocks(), self.link, ())
        promised_flips = getattr(booster, "n_flips_", 0) or 0
        booster.train_drift_, broken = found.drift, []
        exact = booster.spectrum_ is not None and booster.rank_ == len(
            booster.spectrum_
        )
        if booster.max_drift and found.drift > booster.max_drift:
            raise ValueError(
                self._blame(f"moves a protected output by {found.drift:.3g}")
            )
        if exact and found.drift > ROUNDING * max(largest):
            broken.append(f"moves a protected output by {found.drift:.3g}")
        if isinstance(self.link, DecisionLink):
            booster.n_flips_ = found.n_flips
            if (found.n_flips or 0) > promised_flips and (
                exact or booster.preserve_ == "labels"
            ):
                broken.append(f"flips {found.n_flips} protected label(s)")
        if broken:
            warn(self._blame(" and ".join(broken)))

    def check_fixed(self, rows: LayerRows, y: HostArray, must_fix: HostArray) -> None:
        """Raise unless the copy, which gave ``rows``, gets the marked samples right."""
        scores = rows.scores.T
        if isinstance(self.link, DecisionLink):
            wrong = self.link.decide(scores) != self.link.targets(y, len(scores))
        else:
            errors = np.abs(scores - y.reshape(len(y), -1).T)
            wrong = errors > ROUNDING * np.abs(scores).max()
        samples = np.unique(rows.samples[wrong.any(axis=0) & must_fix[rows.samples]])
        if len(samples):
            fault = f"leaves {len(samples)} sample(s) of must_fix wrong"
            raise ConflictError(f"{self._blame(fault)} Or raise the margin.", samples)

    def _comparable(
        self, before: HostArray, after: HostArray
    ) -> tuple[Outputs, Outputs]:
        """Pair the scores; a layer that grew is compared on its old classes."""
        if not self._grown:
            return Outputs(before), Outputs(after)
        assert isinstance(self.link, DecisionLink)
        before = np.vstack([-before, before]) / 2 if len(before) == 1 else before
        old = self.link.targets(before.argmax(axis=0), len(after))
        return Outputs(before, old), Outputs(
            after[: len(before)], self.link.decide(after)
        )

    def _blame(self, fault: str) -> str:
        return (
            f"Rounding the boosted layer to {self.original.last.layer.weight.dtype} "
            f"{fault}. For the guarantee, run the model in a higher precision, and let "
            "the data give the same samples each time, with no random augmentation."
        )


def _check_same_features(old: HostArray, new: HostArray) -> None:
    if old.shape != new.shape or np.abs(old - new).max() > ROUNDING * np.abs(old).max():
        raise ValueError(
            "The model has a forward that was set on the instance, which a copy cannot "
            "use, and which does more than its class's. Put that code in a subclass "
            "or in a wrapping nn.Module."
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

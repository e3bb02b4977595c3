"""From the arguments of ``boost_model`` to a request, in one pass over the data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from torch import nn
from torch.utils.data import IterableDataset

from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models.torch_layer import are_close
from skboost._llboost.roles import unseen_rows
from skboost._llboost.validation import check_must_fix
from skboost._torch.batches import as_loader
from skboost._torch.reading import Reader, last_rows
from skboost._torch.request import Request, Stored
from skboost._torch.samples import Samples
from skboost._torch.targets import read_targets
from skboost._torch.unfreezing import check_settings
from skboost._torch.writing import prepare_copy
from skboost._utils.backend import HostArray
from skboost._utils.rates import most_changes


def read_request(
    reader: Reader,
    twin: nn.Module,
    names: tuple[str, ...],
    data: tuple[Any, Any, Any],
    booster: Any,
    must_fix: Any,
) -> Request:
    """Run the original model on the protected, the new and any holdout ``data``.

    ``twin`` is the deep copy that takes the patch, and ``names`` are to be unfrozen.
    """
    hold: Any = Samples if names else as_loader
    old_data, new_data, holdout = hold(data[0]), hold(data[1]), data[2]
    new = reader.gather(new_data, "new")
    copy = prepare_copy(reader, twin, names, next(reader.batches(new_data, "new")))
    if not copy.last.is_plain:  # so there is training, and maybe other features
        hold = Samples
        if not names:
            old_data, new_data = hold(old_data), hold(new_data)
        new = reader.gather(new_data, "new")
    _check_is_repeatable(reader, copy, old_data)
    if new.labels is None:
        raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
    last, config = reader.last, getattr(reader.model, "config", None)
    classify = None if booster is None else is_classifier(booster)
    kind, y = read_targets(
        new.labels, last.layer.out_features, last.link, config, classify
    )
    if booster is None:
        booster = LLBoostRegressor() if kind == "values" else LLBoostClassifier()
    if hold is Samples:
        check_settings(booster, copy.last)
    fixed = check_must_fix(must_fix, new.n_samples)
    fixed = np.zeros(new.n_samples, dtype=bool) if fixed is None else fixed

    unseen = None
    if holdout is not None:
        unseen = _stored(reader, hold(holdout), "holdout")
    # Labels, KL and max_drift need the rows; a span or squared drift does not.
    exact = (getattr(booster, "preserve", None), booster.rank) == ("outputs", None)
    if unseen or booster.max_drift is not None or (kind != "values" and not exact):
        protected = _stored(reader, old_data, "protected")
    else:
        protected = _summarised(reader, old_data, booster.device)
    if unseen:
        keys, *seen = (
            _keys(*rows)
            for rows in (
                (unseen.features, unseen.owners),
                (protected.features, protected.owners),
                (new.features, new.samples),
            )
        )
        samples = np.unique(unseen.owners)[unseen_rows(keys, *seen)]
        unseen = replace(unseen, counted=np.isin(unseen.owners, samples))
        if booster.max_change_rate is not None:
            most_changes(len(samples), booster.max_change_rate)
    rows = new_data, new, y, fixed, protected, unseen
    return Request(reader, copy, booster, kind, *rows)


def _check_is_repeatable(original: Reader, copy: Reader, data: Any) -> None:
    """Refuse at once if the first protected batch gives the copy other features."""
    first, again = (next(original.batches(data, "protected")) for _ in range(2))
    if isinstance(getattr(data, "dataset", None), IterableDataset):  # it may shuffle
        again = first
    old, new = original.read(first, "protected"), copy.read(again, "protected")
    if not are_close(new.features, old.features, original.last.eps):
        raise ValueError(
            "A copy of the model gives the protected data other outputs than the model "
            "did, so nothing can be guaranteed. Switch off random augmentation, and "
            "whatever is random in eval mode. If the model has a forward that was set "
            "on the instance, move that code to a subclass."
        )


def _stored(reader: Reader, data: Iterable[Any], purpose: str) -> Stored:
    return Stored(data, *reader.store(data, purpose))


def _summarised(reader: Reader, data: Iterable[Any], device: str) -> Stored:
    batches = reader.batches(data, "protected")
    features = (reader.read(batch, "protected").features for batch in batches)
    summary = FeatureSubspace.from_batches(features, device=device)
    return Stored(data, summary, np.zeros(0, dtype=int))


def _keys(features: HostArray, owners: HostArray) -> HostArray:
    """Return some features of each sample, too coarse to depend on its batch."""
    some = features[:, :: max(1, features.shape[1] // 64)][last_rows(owners)]
    return np.round(1024 * np.arcsinh(some))

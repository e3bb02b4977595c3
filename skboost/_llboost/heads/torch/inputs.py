"""From the arguments of ``boost_model`` to a request, in one pass over the data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from skboost._change_rate import most_changes
from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.holdout import unseen_rows
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.torch.batches import as_loader, check_in_order
from skboost._llboost.heads.torch.reading import Reader, last_rows
from skboost._llboost.heads.torch.request import Request, Stored
from skboost._llboost.heads.torch.samples import Samples
from skboost._llboost.heads.torch.targets import read_targets
from skboost._llboost.heads.torch.unfreezing import check_settings
from skboost._llboost.validation import check_must_fix


def read_request(
    reader: Reader,
    train_data: Any,
    val_data: Any,
    holdout: Any,
    booster: Any,
    must_fix: Any,
    trains: bool,
) -> Request:
    """Run the original model on the data, which keeps its order if the call trains."""
    hold: Any = Samples if trains else as_loader
    old_data, new_data = hold(train_data), hold(val_data)
    new = reader.gather(new_data, "new")
    if new.labels is None:
        raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
    last, config = reader.last, getattr(reader.model, "config", None)
    classify = None if booster is None else is_classifier(booster)
    kind, y = read_targets(
        new.labels, last.layer.out_features, last.link, config, classify
    )
    if booster is None:
        booster = LLBoostRegressor() if kind == "values" else LLBoostClassifier()
    if trains:
        check_settings(booster)
    fixed = check_must_fix(must_fix, new.n_samples)
    fixed = np.zeros(new.n_samples, dtype=bool) if fixed is None else fixed
    if fixed.any() and not fixed.all():
        check_in_order(val_data, "must_fix marks", "val_data")

    unseen = None
    if holdout is not None:
        unseen = _stored(reader, hold(holdout), "holdout")
        if booster.max_change_rate is not None:
            most_changes(len(last_rows(unseen.owners)), booster.max_change_rate)
    # Labels, KL and max_drift need the rows; a span or squared drift does not.
    exact = (getattr(booster, "preserve", None), booster.rank) == ("outputs", None)
    if unseen or booster.max_drift is not None or (kind != "values" and not exact):
        protected = _stored(reader, old_data, "protected")
    else:
        protected = _summarised(reader, old_data, booster.device)
    if unseen:
        keys = _keys(unseen.features, unseen.owners)
        unseen_rows(keys, _keys(protected.features, protected.owners), "protected")
        unseen_rows(keys, _keys(new.features, new.samples), "new")
    return Request(reader, booster, kind, new_data, new, y, fixed, protected, unseen)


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

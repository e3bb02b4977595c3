"""Patch the last layer of a torch model, while protected data keeps its predictions."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from sklearn.base import clone, is_classifier

try:
    import torch
except ImportError as error:
    raise ImportError(
        "skboost.nn needs torch. Install the 'torch' extra: pip install \".[torch]\" "
        "in a clone of skboost."
    ) from error

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.torch.batches import as_batches, check_in_order
from skboost._llboost.heads.torch.copies import evaluating
from skboost._llboost.heads.torch.reading import Reader
from skboost._llboost.heads.torch.targets import read_targets
from skboost._llboost.heads.torch.writing import Boosted
from skboost._llboost.links.identity import Identity
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax
from skboost._llboost.validation import check_must_fix, check_parameters
from skboost.exceptions import ConflictError

__all__ = ["boost_model", "extract_features"]

Model = TypeVar("Model", bound=torch.nn.Module)
Booster = LLBoostClassifier | LLBoostRegressor


def extract_features(
    model: torch.nn.Module, data: Any, *, layer: str | None = None
) -> tuple[HostArray, HostArray | None]:
    """Return the inputs of a model's last layer, and the labels.

    Parameters
    ----------
    model : torch.nn.Module
        It runs in eval mode, and is left as it was found.
    data : DataLoader, Dataset or tuple (X, y)
        Samples are tuples that end in the label, or dicts of the model's arguments
        with "labels" or "label". Loaders may shuffle.
    layer : str, default=None
        The name of the ``nn.Linear`` that gives the model's output. None is the last
        one that runs.

    Returns
    -------
    features : ndarray of shape (n_samples, n_features)
        In the order that the data gave them, and in float32 at least. A layer that
        labels tokens gives a row for each real token, or for each labelled one.
    labels : ndarray of shape (n_samples, ...) or None
        In the same order, if the data has them. For a causal language model, those of
        the next tokens.

    Examples
    --------
    >>> import torch
    >>> from skboost.nn import extract_features
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> features, labels = extract_features(model, (torch.ones(3, 4), [0, 1, 1]))
    >>> features.shape, labels
    ((3, 8), array([0, 1, 1]))
    """
    with evaluating(model):
        rows = Reader(model, layer).gather(as_batches(data), "features")
    return rows.features, rows.labels


def boost_model(
    model: Model,
    train_data: Any,
    val_data: Any,
    *,
    booster: Booster | None = None,
    layer: str | None = None,
    must_fix: Any = None,
) -> tuple[Model, Booster]:
    """Patch a model's last layer on new data, and keep its predictions on old data.

    The last layer may give values, one class or several labels a sample, or a label
    for each token. Tokens outside the "attention_mask" are left out, and a label of
    -100 means that a token has none. Labels are shifted if the model's own loss shifts
    them, as a causal language model's does. The copy is run on the protected data at
    the end, and a warning says so if its own precision breaks the guarantee.

    Parameters
    ----------
    model : torch.nn.Module
        It returns a tensor, or an object with ``logits``, and is never changed.
    train_data : DataLoader, Dataset or tuple (X, y)
        The samples to protect, as for :func:`extract_features`. They need no labels,
        and are read twice, so switch random augmentation off.
    val_data : DataLoader, Dataset or tuple (X, y)
        The new samples, with labels. Classes are indices of the outputs, or one-hot.
    booster : LLBoostClassifier or LLBoostRegressor, default=None
        Carries settings such as ``max_drift``, ``margin`` and ``new_classes``, and has
        no ``estimator``, ``protect`` or ``kernel``. None follows the config's
        ``problem_type``, or else is a classifier for class indices and for rows of 0
        and 1, and otherwise a regressor.
    layer : str, default=None
        As for :func:`extract_features`.
    must_fix : bool or array-like of bool, default=None
        True, or a mask over the samples of ``val_data``, which then must not shuffle.
        Those samples come out right, in every token that has a label.

    Returns
    -------
    boosted_model : torch.nn.Module
        A copy of ``model`` in which only the last layer differs. With added classes
        that layer has grown, and so have the labels of a Hugging Face config.
    fitted_booster : LLBoostClassifier or LLBoostRegressor
        A fitted clone of ``booster``, which takes extracted features. Its
        ``status_`` says whether the layer changed, and its ``train_drift_`` and
        ``n_flips_`` come from running ``boosted_model``. It holds no data, and so has
        no ``partial_fit``.

    Raises
    ------
    ConflictError
        If no last layer fixes the samples of ``must_fix``. It names samples by their
        positions in the data.

    Examples
    --------
    >>> import torch
    >>> from skboost.nn import boost_model
    >>> X = torch.randn(300, 40, generator=torch.Generator().manual_seed(0))
    >>> y = X[:, :3].argmax(dim=1)
    >>> model = torch.nn.Linear(40, 3)
    >>> boosted, booster = boost_model(model, (X[:10], None), (X[10:], y[10:]))
    >>> torch.allclose(boosted(X[:10]), model(X[:10]), atol=1e-5)
    True
    >>> booster.status_, booster.preserve_
    ('boosted', 'outputs')
    """
    _check_booster(booster)
    old_batches, new_batches = as_batches(train_data), as_batches(val_data)
    reader, config = Reader(model, layer), getattr(model, "config", None)
    with evaluating(model):
        new = reader.gather(new_batches, "new")
        if new.labels is None:
            raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
        classify = None if booster is None else is_classifier(booster)
        kind, y = read_targets(
            new.labels,
            reader.last.layer.out_features,
            reader.last.link,
            config,
            classify,
        )
        if booster is None:
            booster = LLBoostRegressor() if kind == "values" else LLBoostClassifier()
        fixed = _check_mask(must_fix, new.n_samples, val_data)
        protect, owners = _protected(reader, old_batches, booster)

    fitted = clone(booster).set_params(
        estimator=reader.last.head(kind), protect=protect
    )
    try:
        fitted.fit(
            new.features,
            y,
            # The tokens of one text are held out together.
            groups=new.samples if reader.last.layout == "tokens" else None,
            must_fix=None if fixed is None else fixed[new.samples],
        )
    except ConflictError as error:  # it names rows, which may be tokens
        error.rows = np.unique(new.samples[error.rows])
        error.protected_rows = np.unique(owners[error.protected_rows])
        raise
    fitted.protect = fitted._rounds = None

    several = kind == "classes" and len(fitted.perturbation_) > 1
    link = Identity() if kind == "values" else Softmax() if several else Sigmoid()
    boosted = Boosted(reader, fitted, link)
    with evaluating(model, boosted.model):
        boosted.check_protected(old_batches)
        if fixed is not None:
            rows = boosted.reader.gather(new_batches, "new")
            assert rows.labels is not None
            y = read_targets(
                rows.labels,
                reader.last.layer.out_features,
                reader.last.link,
                config,
                classify,
            )[1]
            boosted.check_fixed(rows, y, fixed)
    return boosted.model, fitted


def _check_booster(booster: Any) -> None:
    if booster is None:
        return
    if not isinstance(booster, Booster) or not (
        booster.estimator is None and booster.protect is None
    ):
        raise ValueError(
            "booster must be an LLBoostClassifier or LLBoostRegressor without "
            "estimator or protect: those come from model and train_data."
        )
    if booster.kernel is not None:
        raise ValueError(
            "A kernel's correction does not fit in a layer. Leave kernel out, or fit "
            "the booster itself on the rows of extract_features."
        )
    check_parameters(booster.get_params(deep=False))


def _check_mask(must_fix: Any, n_samples: int, data: Any) -> HostArray | None:
    mask = check_must_fix(must_fix, n_samples)
    if mask is not None and mask.any() and not mask.all():
        check_in_order(data, "must_fix marks", "val_data")
    return mask


def _protected(
    reader: Reader, batches: Iterable[Any], booster: Booster
) -> tuple[HostArray | FeatureSubspace, HostArray]:
    """Return the protected features, and the sample of each; or only their summary."""
    # Labels, KL and max_drift need the rows; a span or squared drift does not.
    exact = (getattr(booster, "preserve", None), booster.rank) == ("outputs", None)
    if booster.max_drift is not None or (is_classifier(booster) and not exact):
        return reader.store(batches, "protected")
    each = (reader.read(b, "protected") for b in reader.batches(batches, "protected"))
    features = (rows.features for rows in each)
    summary = FeatureSubspace.from_batches(features, device=booster.device)
    return summary, np.zeros(0, dtype=int)

"""Patch a torch model, while protected data keeps its predictions.

:func:`boost_model` returns a patched copy. :func:`extract_features` returns the inputs
of the last layer, for use with the estimators themselves.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state

try:
    import torch
except ImportError as error:
    raise ImportError(
        "skboost.nn needs torch. Install the 'torch' extra: pip install \".[torch]\" "
        "in a clone of skboost."
    ) from error

from skboost._llboost.core.refusals import refuse
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear.adapters import check_is_plain_net, copy_net
from skboost._llboost.models import torch_layer
from skboost._llboost.validation import check_parameters
from skboost._torch.loaders import as_loader
from skboost._torch.patching import patch_by_training, patch_last_layer
from skboost._torch.reading import LayerReader
from skboost._torch.request import Request
from skboost._torch.training import TrainingFailed
from skboost._utils.backend import HostArray, seeded
from skboost._utils.containers import is_skorch
from skboost.exceptions import ConflictError, warn

__all__ = ["boost_model", "extract_features"]

Model = TypeVar("Model")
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
        with "labels" or "label". Every row that a loader can draw is read, in a fixed
        order, whether it shuffles, resamples or drops rows. A sampler that picks a
        subset, such as ``SubsetRandomSampler``, stays within that.
    layer : str, default=None
        The name of the ``nn.Linear`` that gives the model's output. None is the last
        one that runs.

    Returns
    -------
    features : ndarray of shape (n_samples, n_features)
        In the order of the data set or subset, and in float32 at least. A layer that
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
    with torch_layer.evaluating(model):
        rows = LayerReader(model, layer).gather(as_loader(data), "features")
    return rows.features, rows.labels


def boost_model(
    model: Model,
    train_data: Any,
    val_data: Any,
    *,
    booster: Booster | None = None,
    layer: str | None = None,
    must_fix: Any = None,
    unfreeze: str | Iterable[str] | None = None,
    holdout: Any = None,
) -> tuple[Model, Booster]:
    """Patch a model on new data, and keep its predictions on old data.

    Only its last layer changes, unless ``unfreeze`` names more. That layer may give
    values, one class or several labels a sample, or a label for each token. Tokens
    outside the "attention_mask" are left out, and a label of -100 means that a token
    has none. Labels are shifted if the model's own loss shifts them, as a causal
    language model's does.

    A last layer that is tied to another use, or that a subclass, a hook or a
    parametrisation makes more than an affine map, is trained as with ``unfreeze``.

    The copy is run on the data at the end, under any autocast that this call is in. If
    it breaks a promise it is repaired, or else the call raises. In half precision,
    ``preserve="auto"`` keeps labels.

    Parameters
    ----------
    model : torch.nn.Module or fitted skorch net
        It returns a tensor, or an object with ``logits``, and is never changed.
    train_data : DataLoader, Dataset or tuple (X, y)
        The samples to protect, as for :func:`extract_features`. They need no labels,
        and must be the same each time that they are read: no random augmentation.
    val_data : DataLoader, Dataset or tuple (X, y)
        The new samples, with labels. Classes are indices of the outputs, or one-hot.
    booster : LLBoostClassifier or LLBoostRegressor, default=None
        Carries settings such as ``max_drift``, ``max_change_rate`` and ``margin``. It
        has no ``estimator``, ``protect``, ``holdout``, ``kernel``, ``trees``,
        ``rules``, ``ignore_columns`` or ``teacher``. None follows the config's
        ``problem_type``, or else is a classifier for class indices and for rows of 0
        and 1, and otherwise a regressor. Its ``validation_fraction`` is refused unless
        there is training on samples that are not fixes.
    layer : str, default=None
        As for :func:`extract_features`.
    must_fix : bool or array-like of bool, default=None
        True, or a mask over the samples of ``val_data``, in the order of its data set
        or subset. Those samples come out right, in every token that has a label.
    unfreeze : str or list of str, default=None
        Names from ``model.named_modules()`` of modules to train too; in a PEFT model,
        any adapters that they have. The last layer is then repaired until protected
        samples keep their labels, or for a regressor ``max_drift``. Outputs cannot be
        kept, and a numeric ``gamma`` bounds only the last layer's step. The booster's
        ``validation_fraction`` of the new samples, 1,000 at most, is held out, and
        tells when to stop. If this patch scores no better on them than the last
        layer's, or cannot be repaired, that one is returned with a warning. The
        booster's ``random_state`` seeds the training, and None is a fixed seed.
    holdout : DataLoader, Dataset or tuple (X, y), default=None
        Samples like those that the model serves, which neither trained it nor are
        protected. They need no labels. The copy is run on them for ``change_rate_``
        and ``max_change_rate``. A text changes if any of its tokens does.

    Returns
    -------
    boosted_model : torch.nn.Module or skorch net
        A copy of ``model`` in which only the last layer differs, and any unfrozen
        modules. With added classes that layer has grown, and so have the labels of a
        Hugging Face config. In a PEFT model, what changed and has no adapter is added
        to ``modules_to_save``.
    fitted_booster : LLBoostClassifier or LLBoostRegressor
        A fitted clone of ``booster``, which takes the features of ``boosted_model``.
        Its ``status_`` says whether the model changed, and ``unfrozen_`` lists the
        names of ``unfreeze`` that did. ``train_drift_``, ``n_flips_`` and
        ``change_rate_`` come from running ``boosted_model``. It holds no data, and so
        has no ``partial_fit``. Where the last layer is not affine, its head is the
        identity, and takes that layer's outputs.

    Raises
    ------
    ConflictError
        If no last layer fixes the samples of ``must_fix``. It names samples by their
        positions in the data. Also if the fixes are likely to ruin other samples; a
        numeric ``gamma``, or ``max_change_rate`` with a holdout, accepts that.
    ValueError
        If the copy breaks a promise that cannot be repaired, such as unchanged outputs
        in half precision.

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
    _check_booster(booster, holdout)
    module: Any = model
    if is_skorch(model):
        module, booster = _open_net(model, booster)
    torch_layer.check_is_readable(module)
    reader, data = LayerReader(module, layer), (train_data, val_data, holdout)
    with torch.inference_mode(False):  # or else the copy could not be trained
        if is_skorch(model):
            boosted = copy_net(model)
            copied = boosted.module_
        else:
            boosted = copied = torch_layer.copy_with(model, module)
        torch_layer.drop_shared_forwards(copied, module)
        with torch_layer.evaluating(module, copied):
            request = Request(reader, copied, data, booster, must_fix, unfreeze)
            return boosted, _patch(request)


def _patch(request: Request) -> Any:
    """Patch the request's copy, by training if need be, and return its booster."""
    if not request.trains:
        return patch_last_layer(request)
    # The clone's generator is a copy, so the user's stays as it was.
    rng = check_random_state(clone(request.booster).random_state or 0)
    last, seed = request.copy.last, int(rng.randint(2**31 - 1))
    try:
        with seeded(seed, last.layer.weight.device):
            return patch_by_training(request, seed)
    except TrainingFailed as error:
        reason = str(error)
    if not last.is_plain:
        message = (
            f"{request.why_trained()} {reason}. A plain nn.Linear with its own "
            "weights needs no training."
        )
        fixes = request.fixed.nonzero()[0]
        raise ConflictError(message, fixes) if len(fixes) else ValueError(message)
    fitted = patch_last_layer(request)
    warn(f"Only the last layer was patched, despite unfreeze: {reason}.")
    return fitted


def _open_net(net: Any, booster: Booster | None) -> tuple[torch.nn.Module, Booster]:
    """Return a skorch net's module, and the booster or one of the net's own kind."""
    net.check_is_fitted()
    check_is_plain_net(net)
    if getattr(booster, "new_classes", "error") != "error":
        raise ValueError("A skorch net cannot gain classes. Patch its module_ instead.")
    default = LLBoostClassifier if is_classifier(net) else LLBoostRegressor
    return net.module_, default() if booster is None else booster


def _check_booster(booster: Any, holdout: Any) -> None:
    """Refuse the settings that no call can keep, before any data is read."""
    if booster is None:
        return
    if not isinstance(booster, Booster) or not (
        booster.estimator is None and booster.protect is None
    ):
        raise ValueError(
            "booster must be an LLBoostClassifier or LLBoostRegressor without "
            "estimator or protect: those come from model and train_data."
        )
    parameters = booster.get_params(deep=False)
    asked = [name for name, value in parameters.items() if value is not None]
    if booster.trees in ("auto", False):
        asked.remove("trees")
    if holdout is None and booster.max_change_rate:
        asked.append("holdout")
    for name in asked:
        refuse("boost_model", name)
    check_parameters(parameters)

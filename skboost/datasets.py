"""Synthetic problems whose true weights are known."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Bunch, check_array, check_random_state, check_scalar

__all__ = ["make_gaussian_regression"]


def make_gaussian_regression(
    *,
    n_train: int = 100,
    n_val: int = 100,
    n_test: int = 1000,
    n_features: int = 400,
    n_targets: int = 1,
    noise: float = 0.0,
    spectrum: ArrayLike | None = None,
    target_norm: float = 1.0,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Make training, validation and test rows of a linear model on Gaussian features.

    The targets are ``X @ coef.T`` plus noise, with no intercept. With the default
    ``noise`` and ``spectrum``, this is the setting of :mod:`skboost.theory`.

    Parameters
    ----------
    n_train : int, default=100
        The number of training rows. Any of the three sets may be empty.
    n_val : int, default=100
        The number of validation rows.
    n_test : int, default=1000
        The number of test rows.
    n_features : int, default=400
        The number of features.
    n_targets : int, default=1
        The number of outputs. With 1, the targets and ``coef`` are 1-D.
    noise : float, default=0.0
        The standard deviation of the Gaussian noise on each target.
    spectrum : array-like of shape (n_features,), default=None
        The eigenvalues of the features' covariance, which is diagonal: feature j has
        the variance ``spectrum[j]``. None is all ones.
    target_norm : float, default=1.0
        The Frobenius norm of the true weights, whose direction is uniform. With 0 the
        targets are pure noise.
    random_state : int, RandomState instance or None, default=None
        Pass an int for the same data at every call.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        A dictionary of float64 arrays, whose keys are also attributes.

        X_train, X_val, X_test : ndarray of shape (n_rows, n_features)
            The rows of each set.
        y_train, y_val, y_test : ndarray of shape (n_rows,) or (n_rows, n_targets)
            Their targets.
        coef : ndarray of shape (n_features,) or (n_targets, n_features)
            The true weights, laid out as a fitted model's ``coef_``.

    See Also
    --------
    sklearn.datasets.make_regression : One set of rows, with sparse true weights.

    Notes
    -----
    Under one seed, a larger set begins with the rows of a smaller one, and neither the
    other sets nor ``coef`` change. So a learning curve varies only what it means to.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skboost.datasets import make_gaussian_regression
    >>> data = make_gaussian_regression(n_train=200, n_features=400, random_state=0)
    >>> data.X_train.shape, data.y_test.shape, data.coef.shape
    ((200, 400), (1000,), (400,))

    Half as many rows as features explain about half the variance.

    >>> model = LinearRegression().fit(data.X_train, data.y_train)
    >>> round(model.score(data.X_test, data.y_test), 1)
    0.5
    """
    sizes = {"train": n_train, "val": n_val, "test": n_test}
    for part, n_rows in sizes.items():
        check_scalar(n_rows, f"n_{part}", Integral, min_val=0)
    check_scalar(n_features, "n_features", Integral, min_val=1)
    check_scalar(n_targets, "n_targets", Integral, min_val=1)
    for name, value in (("noise", noise), ("target_norm", target_norm)):
        if not math.isfinite(check_scalar(value, name, Real, min_val=0)):
            raise ValueError(f"{name} must be finite, got {value}.")
    scales = np.sqrt(_check_spectrum(spectrum, n_features))

    entropy = check_random_state(random_state).randint(2**32, size=4, dtype=np.uint32)
    rng = np.random.default_rng(entropy)
    coef = rng.standard_normal(
        n_features if n_targets == 1 else (n_targets, n_features)
    )
    coef *= target_norm / np.linalg.norm(coef)

    data = Bunch(coef=coef)
    for part, n_rows in sizes.items():
        # Separate streams keep one set's size from shifting any other draw.
        for_rows, for_noise = rng.spawn(2)
        X = for_rows.standard_normal((n_rows, n_features))
        X *= scales
        y = X @ coef.T
        data[f"X_{part}"] = X
        data[f"y_{part}"] = y + noise * for_noise.standard_normal(y.shape)
    return data


def _check_spectrum(spectrum: ArrayLike | None, n_features: int) -> NDArray[np.float64]:
    if spectrum is None:
        return np.ones(n_features)
    if np.shape(spectrum) != (n_features,):
        raise ValueError(
            f"spectrum has the shape {np.shape(spectrum)}, but n_features is "
            f"{n_features}. Give a 1-D array with one variance per feature."
        )
    variances = check_array(
        spectrum, ensure_2d=False, dtype=np.float64, input_name="spectrum"
    )
    if variances.min() < 0:
        raise ValueError(
            f"spectrum holds variances, which must be 0 or more, got {variances.min()}."
        )
    return variances

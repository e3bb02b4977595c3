"""The LLBoost paper's results on noiseless linear regression, as functions.

Rows are samples, unlike in the paper, and weights are laid out as scikit-learn's
``coef_``. With several outputs every norm is the Frobenius norm.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincc
from sklearn.utils import check_array

__all__ = [
    "expected_risk",
    "improvement_lower_bound",
    "improvement_probability",
    "interpolating_solution",
]

_Floats: TypeAlias = NDArray[np.float64]


def interpolating_solution(
    X: ArrayLike, y: ArrayLike, init: ArrayLike | None = None
) -> _Floats:
    """Return the weights that gradient descent on squared error converges to.

    This is Theorem 1. Descent moves only within the span of the rows, so the part of
    ``init`` that is orthogonal to them survives.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        Dense rows, of any rank. For an intercept, append a column of ones.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The targets.
    init : array-like of shape (n_features,) or (n_targets, n_features), default=None
        Where descent starts. None is 0, which gives the solution of least norm.

    Returns
    -------
    coef : ndarray of shape (n_features,) or (n_targets, n_features)
        The least-squares solution nearest to ``init``, in float64, and 1-D if y is.
        It fits y exactly if any weights do.

    See Also
    --------
    expected_risk : Its mean error on Gaussian rows.

    Examples
    --------
    One row fixes the first weight, and says nothing about the second.

    >>> from skboost.theory import interpolating_solution
    >>> interpolating_solution([[2, 0]], [6])
    array([3., 0.])
    >>> interpolating_solution([[2, 0]], [6], init=[1, 5])
    array([3., 5.])
    """
    rows = check_array(X, dtype=[np.float64, np.float32], input_name="X")
    targets = _check_table(y, "y")
    n_samples, n_features = rows.shape
    if len(targets) != n_samples:
        raise ValueError(
            f"X has {n_samples} rows, but y has {len(targets)}. Rows are samples here, "
            "unlike in the paper: transpose an array that has them as columns."
        )
    start = _check_init(init, (*targets.shape[1:], n_features))

    # Rounding to float32 gives dependent rows small singular values, which must not be
    # inverted. NumPy's usual eps * max(shape) would be 0.12 at a million features.
    tolerance = max(
        np.finfo(rows.dtype).eps * np.sqrt(min(rows.shape)),
        np.finfo(np.float64).eps * max(rows.shape),
    )
    rows = rows.astype(np.float64, copy=False)
    step = np.linalg.lstsq(rows, targets - rows @ start.T, rcond=tolerance)[0]
    return start + step.T


def expected_risk(
    coef: ArrayLike, n_samples: ArrayLike, init: ArrayLike | None = None
) -> float | _Floats:
    """Return the interpolating solution's mean squared error on a new row.

    This is Theorem 2: ``‖init - coef‖² (1 - n_samples / n_features)``. It assumes
    independent standard normal features and no noise, and averages over training sets.

    Parameters
    ----------
    coef : array-like of shape (n_features,) or (n_targets, n_features)
        The true weights.
    n_samples : int or array-like of int
        The number of training rows. From ``n_features`` on, the risk is 0.
    init : array-like of the shape of ``coef``, default=None
        Where gradient descent starts. None is 0.

    Returns
    -------
    risk : float or ndarray of the shape of ``n_samples``
        Summed over the outputs, where ``mean_squared_error`` would average them.

    See Also
    --------
    interpolating_solution : The weights whose risk this is.

    Examples
    --------
    >>> from skboost.theory import expected_risk
    >>> expected_risk([1, 1, 1, 1], n_samples=1)
    3.0
    >>> expected_risk([1, 1, 1, 1], [0, 2, 4, 8], init=[1, 1, 1, 0])
    array([1. , 0.5, 0. , 0. ])
    """
    weights = _check_table(coef, "coef")
    n_features = weights.shape[-1]
    if n_features == 1 and weights.size > 1:
        raise ValueError(
            f"coef is a column, which would mean {weights.size} outputs of one "
            "feature. Its shape must be (n_targets, n_features): pass np.ravel(coef)."
        )
    n_rows = _check_counts(n_samples, "n_samples", least=0)
    distance = np.sum((_check_init(init, weights.shape) - weights) ** 2)
    return _unwrap(distance * np.maximum(n_features - n_rows, 0) / n_features)


def improvement_probability(
    n_features: ArrayLike,
    *,
    gamma: ArrayLike,
    target_norm: ArrayLike = 1.0,
    epsilon: ArrayLike = 0.0,
) -> float | _Floats:
    """Return the chance that a random start beats the solution of least norm.

    This is Proposition 3, for any radius and margin. The start is uniform on a sphere
    about 0, and succeeds if it lowers :func:`expected_risk` by at least
    ``epsilon * (1 - n / d)``. The chance is the same for every n < d. Array arguments
    are broadcast together.

    Parameters
    ----------
    n_features : int or array-like of int
        The number of weights, d. With several outputs, pass ``coef.size``.
    gamma : float or array-like
        The sphere's radius, above 0.
    target_norm : float or array-like, default=1.0
        The norm of the true weights, above 0.
    epsilon : float or array-like, default=0.0
        The margin. A negative one tolerates that much harm.

    Returns
    -------
    probability : float or ndarray
        At most 1/2, unless ``epsilon`` is negative.

    See Also
    --------
    improvement_lower_bound : The paper's bound on it.

    Notes
    -----
    A start succeeds if its cosine with the true weights is at least
    ``κ = (gamma + epsilon / gamma) / (2 * target_norm)``. So none does for κ > 1, and
    all do for κ ≤ -1.

    Examples
    --------
    At the radius 1/√d, the paper's constant of 0.31 is the chance of any gain. The
    margin of 1/d that the paper states with it halves the chance.

    >>> from skboost.theory import improvement_probability
    >>> improvement_probability(10**6, gamma=1e-3, epsilon=[0, 1e-6]).round(3)
    array([0.309, 0.159])
    """
    d, kappa = _check_cap(n_features, gamma, target_norm, epsilon)
    # The squared cosine is Beta(1/2, (d - 1)/2). Its upper tail is taken directly,
    # since 1 - κ² loses a small κ, and 1 - cdf a small probability.
    tail = betaincc(0.5, (np.maximum(d, 2) - 1) / 2, np.clip(kappa, -1, 1) ** 2) / 2
    cap = np.where(kappa < 0, 1 - tail, tail)
    two_points = np.mean([kappa <= -1, kappa <= 1], axis=0)  # the sphere of d = 1
    return _unwrap(np.where(d == 1, two_points, cap))


def improvement_lower_bound(
    n_features: ArrayLike,
    *,
    gamma: ArrayLike,
    target_norm: ArrayLike = 1.0,
    epsilon: ArrayLike = 0.0,
) -> float | _Floats:
    """Return Theorem 3's lower bound on :func:`improvement_probability`.

    Array arguments are broadcast together.

    Parameters
    ----------
    n_features : int or array-like of int
        The number of weights, d. The bound is undefined below 4.
    gamma : float or array-like
        The sphere's radius, above 0.
    target_norm : float or array-like, default=1.0
        The norm of the true weights, above 0.
    epsilon : float or array-like, default=0.0
        The margin.

    Returns
    -------
    bound : float or ndarray
        Between 0 and 1/2. It is 0 where the paper's expression is negative.

    See Also
    --------
    improvement_probability : The exact value, and the meaning of κ.

    Notes
    -----
    The paper's expression is a bound only for κ in [0, 1]. The probability falls as κ
    grows, so outside that range the value at the nearer end is returned.

    Examples
    --------
    >>> from skboost.theory import improvement_lower_bound
    >>> improvement_lower_bound(10**6, gamma=[1e-3, 2e-3, 1e-2]).round(2)
    array([0.3, 0.1, 0. ])
    """
    d, kappa = _check_cap(n_features, gamma, target_norm, epsilon)
    if np.any(d < 4):
        raise ValueError(
            f"Theorem 3's bound is undefined for n_features < 4, got {d.min():g}. "
            "Use improvement_probability, which is exact in any dimension."
        )
    kappa = np.clip(kappa, 0, 1)
    slope = np.sqrt(d) * np.sqrt(d - 1) / (d - 2) * (np.sqrt(2 * (d - 4)) + 1)
    shortfall = slope * kappa * np.sqrt(1 - kappa**2) / (2 * np.sqrt(np.pi))
    return _unwrap(np.maximum(np.arccos(kappa) / np.pi - shortfall, 0))


def _check_cap(
    n_features: ArrayLike, gamma: ArrayLike, target_norm: ArrayLike, epsilon: ArrayLike
) -> tuple[_Floats, _Floats]:
    """Return d, and the least cosine κ that a successful start has."""
    d = _check_counts(n_features, "n_features", least=1)
    radius = _check_positive(gamma, "gamma")
    norm = _check_positive(target_norm, "target_norm")
    margin = _check_reals(epsilon, "epsilon")
    shapes = d.shape, radius.shape, norm.shape, margin.shape
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"n_features, gamma, target_norm and epsilon have the shapes {shapes}, "
            "which do not broadcast. Pass scalars, or arrays of one shape."
        ) from None
    with np.errstate(over="ignore"):  # an infinite κ has the right answer, 0 or 1
        return d, (radius + margin / radius) / norm / 2


def _check_table(values: ArrayLike, name: str) -> _Floats:
    if np.asarray(values).ndim > 2 or values is None or np.isscalar(values):
        raise ValueError(f"{name} must be an array of one or two dimensions.")
    return check_array(values, ensure_2d=False, dtype=np.float64, input_name=name)


def _check_init(init: ArrayLike | None, shape: tuple[int, ...]) -> _Floats:
    if init is None:
        return np.zeros(shape)
    start = _check_table(init, "init")
    # One output may be a vector or a single row. Nothing else is broadcast.
    if start.shape not in (shape, (1, *shape)) and (1, *start.shape) != shape:
        raise ValueError(
            f"init has the shape {start.shape}, but the weights have {shape}. Give "
            "one row per output and one column per feature, as in coef_."
        )
    return start.reshape(shape)


def _check_reals(values: ArrayLike, name: str) -> _Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number or an array of them, got {values!r}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {values!r}.")
    return array.astype(np.float64)


def _check_positive(values: ArrayLike, name: str) -> _Floats:
    array = _check_reals(values, name)
    if np.any(array <= 0):
        raise ValueError(f"{name} is a length, and must be above 0, got {values!r}.")
    return array


def _check_counts(values: ArrayLike, name: str, *, least: int) -> _Floats:
    array = _check_reals(values, name)
    if np.any((array < least) | (array % 1 != 0)):
        raise ValueError(
            f"{name} must be a whole number of at least {least}, got {values!r}."
        )
    return array


def _unwrap(values: _Floats) -> float | _Floats:
    return float(values) if values.ndim == 0 else values

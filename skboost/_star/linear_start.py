"""The linear model that the default net starts as, since nets are slow to match one."""

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from skboost._star.hull import Array
from skboost._star.inputs import numpy_only

RIDGE_PENALTIES = np.logspace(-2, 4, 13)


@numpy_only
def fit_linear(
    X: Array, y: Array, weight: Array, n_outputs: int
) -> tuple[Array, Array]:
    """Return coefficients of the shape (n_features, n_outputs), and intercepts."""
    coef = np.zeros((n_outputs, X.shape[1]))
    if y.ndim == 2:
        if len(y) == 1:  # ridge chooses its penalty by leaving one row out
            return coef.T, y[0]
        ridge = RidgeCV(RIDGE_PENALTIES, alpha_per_target=True).fit(X, y, weight)
        return ridge.coef_.reshape(coef.shape).T, np.asarray(ridge.intercept_)
    # A class that these rows lack keeps this small share.
    intercept = np.log((np.bincount(y, weight, n_outputs) + 1) / len(y))
    if len(seen := np.unique(y)) > 1:
        model = LogisticRegression(tol=1e-3, max_iter=1000).fit(X, y, weight)
        # Two classes share one logit.
        sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
        coef[seen] = sides[:, None] * model.coef_
        intercept[seen] = sides * model.intercept_
    return coef.T, intercept

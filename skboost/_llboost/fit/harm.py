"""What the step that fixes some rows is likely to do to rows that nobody listed.

No held-out rows vouch for that step. It can be huge along directions that the protected
rows happen to leave free, and that the next rows will not.
"""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from skboost._llboost.arrays.backend import BLOCK_ENTRIES, HostArray
from skboost._llboost.fit.job import Job
from skboost._llboost.heads.base import HeadRows, WeightsHead
from skboost._llboost.links.base import DecisionLink
from skboost._warnings import warn

# The protected rows that stand for unseen ones.
N_ROWS = 256
# A classifier's step is ruinous if it changes this share of their labels.
RUINOUS_SHARE = 0.15


def share_changed(job: Job, step: HostArray) -> float:
    """Estimate the share of unseen rows like the protected whose label it changes."""
    assert isinstance(job.link, DecisionLink)
    before, after = map(job.link.decide, _unseen_scores(job, step))
    return float((before != after).any(axis=0).mean())


def warn_if_ruinous(job: Job, step: HostArray) -> None:
    """Warn, with the figure, of a fixing step that is likely to ruin other rows."""
    assert job.fixed is not None
    if isinstance(job.link, DecisionLink):
        if (share := share_changed(job, step)) < RUINOUS_SHARE:
            return
        harm = (
            f"change the labels of about {share:.0%} of other rows like the protected"
        )
    else:
        old, new = _unseen_scores(job, step)
        needed = job.head.scores(job.fixed, step) - job.head.scores(job.fixed)
        drift, gap = (float(np.sqrt(np.mean(d**2))) for d in (new - old, needed))
        spread = float(np.sqrt(old.var(axis=1).mean()))
        # A move no larger than the errors that it fixes may well be for the better.
        usual = max(np.clip(gap, spread / 2, spread), job.settings.max_drift or 0)
        if spread == 0 or drift <= usual:
            return
        harm = (
            f"move other rows like the protected by about {drift:.3g}, where the "
            f"model's outputs spread by {spread:.3g}"
        )
    warn(
        f"The fixes take a step that is likely to {harm}. Measure that with holdout or "
        "compare_models. To lessen it, fix fewer rows, protect more, or give "
        "trees=True (to boost_model, unfreeze instead)."
    )


def _unseen_scores(job: Job, step: HostArray) -> tuple[HostArray, HostArray]:
    """Return scores of made-up rows like the protected ones, before and after."""
    head, old = job.head, job.head.protected
    assert isinstance(head, WeightsHead)
    n_rows = len(old.sample)
    most = max(16, min(N_ROWS, BLOCK_ENTRIES // head.n_outputs))
    # Only all of a summary's rows together stand for the real ones.
    stride = -(-n_rows // most) if old.has_rows else 1
    rows = HeadRows(old.sample, old.X, old.matrix).where(
        np.arange(n_rows) % stride == 0
    )
    before, after = head.scores(rows), head.scores(rows, step)
    # A few rows are used many times, each with another draw of what they do not show.
    draws = np.arange(max(most, before.shape[1])) % before.shape[1]
    before, after = before[:, draws], after[:, draws]
    moved = np.flatnonzero(step.any(axis=1))
    if (features := head.between_protected(len(draws))) is not None:
        after[moved] = before[moved] + step[moved] @ features.T
    elif len(moved):
        count = old.n_rows if old.has_rows else old.sample.row_weights.sum()
        unshown = _unshown_spread(rows.matrix, count)
        factor = np.asarray(
            np.linalg.qr((step[moved, : len(unshown)] * unshown).T, mode="r")
        )
        noise = np.random.default_rng(0).standard_normal((len(factor), len(draws)))
        after[moved] += factor.T @ noise
    return before, after


def _unshown_spread(matrix: HostArray, n_rows: float) -> HostArray:
    """Return for each column the spread that a sample of ``n_rows`` does not show.

    That is the diagonal part of its covariance under oracle approximating shrinkage
    (Chen and others, 2010), estimated from some of the rows.
    """
    rows = (sparse.csr_array if sparse.issparse(matrix) else np.asarray)(
        matrix, dtype=float
    )
    mean, squares = rows.mean(axis=0), (rows**2).mean(axis=0)
    varies = squares - mean**2 > 1e-14 * squares
    spread = np.sqrt(np.where(varies, squares - mean**2, 0.0))
    rows = (rows if sparse.issparse(rows) else rows - mean) * (
        varies / (spread + ~varies)
    )
    gram = safe_sparse_dot(rows, rows.T, dense_output=True) / rows.shape[0]
    gram = gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()
    width, energy = varies.sum(), np.sum(gram**2)
    shrinkage = (energy + width**2) / ((n_rows + 1) * max(energy - width, 1e-12))
    return spread * np.sqrt(min(1.0, shrinkage))

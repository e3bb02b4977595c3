"""Refusing a step that is likely to ruin rows that nobody listed.

No held-out rows vouch for the step that fixes some rows, nor for one that was learned
from rows that were picked for being wrong. So their harm is estimated.
"""

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.utils.extmath import safe_sparse_dot

from skboost._llboost.arrays.backend import BLOCK_ENTRIES, HostArray
from skboost._llboost.arrays.rows import stack_rows
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.solve import Patch
from skboost._llboost.heads.base import HeadRows, WeightsHead
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.solvers.convex.selection import MIN_GROUPS
from skboost.exceptions import ConflictError

# The protected rows that stand for unseen ones.
N_ROWS = 256
# Fixes are ruinous if they change this share of those rows' labels.
RUINOUS_SHARE = 0.2
# New rows are a segment if a forest tells them from the protected ones this well.
SEGMENT_AUC = 0.9
ACCEPT = (
    "To accept the step, give gamma a number, or limit it with holdout and "
    "max_change_rate."
)


def check_harm(job: Job, patch: Patch, *, may_be_picked: bool) -> None:
    """Raise for a ruinous step, unless the user has set a limit of their own.

    The new rows ``may_be_picked`` for being wrong, unless a split has chosen them, or
    they bring a new class.
    """
    limited = job.settings.max_change_rate is not None or job.settings.is_limited_later
    if limited or job.gamma is not None or patch.step is None:
        return
    if patch.learned is not None and may_be_picked:
        _check_fair_sample(job)
    must_fix = job.head.new.sample.marks("must_fix")
    # A box of added trees holds only the near neighbours of its row.
    if not (must_fix.any() and isinstance(job.head, WeightsHead)):
        return
    fixing = patch.step if patch.learned is None else patch.step - patch.learned
    if harm := _harm_of_fixes(job, fixing):
        raise ConflictError(
            f"The fixes take a step that is likely to {harm}. Fix fewer rows, protect "
            f"more, or give trees=True (to boost_model, unfreeze instead). {ACCEPT}",
            job.head.new.sample.places(np.flatnonzero(must_fix)),
        )


def share_changed(job: Job, step: HostArray) -> float:
    """Estimate the share of unseen rows like the protected whose label it changes."""
    assert isinstance(job.link, DecisionLink)
    before, after = map(job.link.decide, _simulated_scores(job, step))
    return float((before != after).any(axis=0).mean())


def _check_fair_sample(job: Job) -> None:
    """Raise if the new rows are nearly all mistakes, and lie among the protected ones.

    The patch has learned to overturn the labels of rows like the new ones. Unless those
    are a segment of their own, it does that to rows like the protected ones too.
    """
    link, new = job.link, job.new
    if not isinstance(link, DecisionLink):
        return
    labels, decided = link.targets(new.y, len(new.scores)), link.decide(new.scores)
    right = float(np.mean(decided == labels))
    chance = 1 / 2 if len(labels) == len(new.scores) else 1 / len(new.scores)
    if right < chance / 2 and len(new.y) >= MIN_GROUPS and not _is_segment(job):
        raise ValueError(
            f"The model is right on only {right:.0%} of the new rows, and they do not "
            "stand apart from the protected ones, so learning from them would overturn "
            "many right labels. Rows that were picked for being wrong are no fair "
            "sample: give the rows that it gets right too, or correct just these with "
            f"must_fix=True. {ACCEPT}"
        )


def _is_segment(job: Job) -> bool:
    """Run a two-sample test: the out-of-bag AUC of a forest that tells rows apart."""
    head, parts = job.head, []
    if not head.protected.has_rows:
        return False
    for rows in head.protected, job.new.given:
        points = head.points(rows)
        parts.append(points[:: -(-points.shape[0] // (2 * N_ROWS))])
    is_new = np.repeat([False, True], [part.shape[0] for part in parts])
    forest = RandomForestClassifier(
        50, max_features=0.3, oob_score=True, random_state=0
    )
    votes = forest.fit(stack_rows(*parts), is_new).oob_decision_function_
    return roc_auc_score(is_new, votes[:, 1]) >= SEGMENT_AUC


def _harm_of_fixes(job: Job, step: HostArray) -> str | None:
    """Describe what the step does to unseen rows, if that is ruinous."""
    assert job.fixed is not None
    if isinstance(job.link, DecisionLink):
        if (share := share_changed(job, step)) < RUINOUS_SHARE:
            return None
        return (
            f"change the labels of about {share:.0%} of other rows like the protected"
        )
    old, new = _simulated_scores(job, step)
    needed = job.head.scores(job.fixed, step) - job.head.scores(job.fixed)
    drift, error = (float(np.sqrt(np.mean(d**2))) for d in (new - old, needed))
    spread = float(np.sqrt(old.var(axis=1).mean()))
    # A move no larger than the errors that it fixes may well be for the better.
    usual = max(np.clip(error, spread / 2, spread), job.settings.max_drift or 0)
    if spread == 0 or drift <= usual:
        return None
    return (
        f"move other rows like the protected by about {drift:.3g}, where the model's "
        f"outputs spread by {spread:.3g}"
    )


def _simulated_scores(job: Job, step: HostArray) -> tuple[HostArray, HostArray]:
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

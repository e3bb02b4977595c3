"""What to tell a user whose ``must_fix`` rows cannot all be fixed.

Rows are given by their indices among the job's fixed rows, and among the protected.
"""

import math

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.findings import Findings
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.fit.job import Job
from skboost.exceptions import ConflictError

MOST_NAMED = 10


def clash(
    job: Job,
    guarantee: Guarantee,
    own: HostArray,
    others: HostArray,
    excess: float = math.inf,
) -> ConflictError:
    """Return the error for fixed rows that clash with each other or with ``others``.

    With a finite ``excess`` they nearly do: a fix's step is that many times too long.
    """
    head, settings, protected = job.head, job.settings, job.head.protected
    assert job.fixed is not None
    holds = guarantee.keeps_outputs or guarantee.rank > 0
    # Held directions come from all protected rows, and of very many the solver has
    # seen only some. So name the nearest.
    if protected.has_rows and (protected.is_sample if len(others) else holds):
        clashing = job.fixed.where(np.isin(np.arange(len(job.fixed.sample)), own))
        nearest = np.unique(head.nearest_protected(clashing))
        others = np.r_[nearest, others[~np.isin(others, nearest)]]
    own, others = _places(job, own), protected.places(others)
    ways = ["check their targets, or take them out of must_fix"]
    if len(others):
        ways.append("take those protected rows out")
    if settings.max_drift is not None:
        ways.append("raise max_drift")
    elif holds and protected.has_rows and head.classes is not None:
        ways.append("set preserve='labels' and rank=None")
    elif holds:
        ways.append("allow some drift, with max_drift or rank")
    if not isinstance(settings.margin, str):
        ways.append("lower the margin")
    ways += head.more_room
    cause = f"the protected rows {_listed(others)}" if len(others) else "the guarantee"
    found = f"No model fixes the new rows {_listed(own)}: they clash"
    if excess < math.inf:
        found = (
            f"Only an absurdly large step could fix the new rows {_listed(own)}, at "
            f"least {excess:.1g} times as long as their errors ask for: they nearly "
            "clash"
        )
    return ConflictError(
        f"{found} with each other or with {cause}. You can {'; or '.join(ways)}.",
        own,
        others,
    )


def inseparable(job: Job, own: HostArray, others: HostArray) -> ConflictError:
    """Return the error for rows that clash, and that no cut of a tree can part."""
    own, others = _places(job, own), job.head.protected.places(others)
    twins = f"the protected rows {_listed(others)}" if len(others) else "each other"
    ways = ["check their targets, or take them out of must_fix"]
    if len(others):
        ways.append("take those protected rows out")
        if job.head.classes is None or job.settings.max_drift is not None:
            ways.append("let those move as far, with max_drift")
    return ConflictError(
        f"No trees fix the new rows {_listed(own)}: they clash with {twins}, and equal "
        "them in every column that added trees read, which leaves out monotone ones. "
        f"You can {'; or '.join(ways)}.",
        own,
        others,
    )


def too_far(job: Job, own: HostArray, others: HostArray, norm: float) -> ConflictError:
    """Return the error for a ``gamma`` below ``norm``, the least that would do."""
    own = _places(job, own)
    return ConflictError(
        f"gamma={job.gamma:.3g} is too small to fix the new rows {_listed(own)}. Try "
        f"gamma={1.01 * norm:.3g} or more, or gamma='auto'.",
        own,
        job.head.protected.places(others),
    )


def too_many_changes(job: Job, n_changed: int, n_rows: int, most: int) -> ConflictError:
    """Return the error for fixes whose least step fails ``max_change_rate``."""
    assert job.fixed is not None
    return ConflictError(
        f"The least step that fixes the rows changes {n_changed:,} of the {n_rows:,} "
        f"rows of holdout, and max_change_rate={job.settings.max_change_rate:g} allows "
        f"{most:,}. Fix fewer rows, raise max_change_rate, or give a larger holdout.",
        _places(job, np.arange(len(job.fixed.sample))),
    )


def lost_to_rounding(
    job: Job, unfixed: Findings, rejected: Findings | None
) -> ConflictError:
    """Return the error for a step that holds in exact sums, but not in the model."""
    (kind, own), *_ = unfixed.broken.items()
    broken = {} if rejected is None else rejected.broken
    others = next((rows for k, rows in broken.items() if k is not kind), own[:0])
    size = (
        ""
        if rejected is None
        else f", and moves a protected score by {rejected.drift:.3g}"
    )
    ways = "check those", "use float64", *job.head.more_room
    return ConflictError(
        "The step that fixes the must_fix rows is too large to keep every promise in "
        f"the model's own precision{size}. They probably lie very near protected rows, "
        f"or each other, with other targets. You can {'; or '.join(ways)}.",
        _places(job, own),
        job.head.protected.places(others[:MOST_NAMED]),
    )


def _places(job: Job, own: HostArray) -> HostArray:
    assert job.fixed is not None
    return np.sort(job.fixed.sample.places(own))


def _listed(rows: HostArray) -> str:
    more = f" and {len(rows) - MOST_NAMED} more" if len(rows) > MOST_NAMED else ""
    return f"{rows[:MOST_NAMED].tolist()}{more}"

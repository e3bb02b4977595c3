"""What to tell a user whose ``must_fix`` rows cannot all be fixed."""

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.heads.base import Head, HeadRows
from skboost.exceptions import ConflictError

MOST_NAMED = 10


def clash(
    head: Head,
    fixed: HeadRows,
    rows: list[HostArray],
    guarantee: Guarantee,
    settings: Settings,
) -> ConflictError:
    """Return the error for fixed ``rows[0]`` and any protected ``rows[1]``."""
    own = np.sort(fixed.sample.places(rows[0]))
    others = rows[1] if len(rows) > 1 else np.zeros(0, dtype=int)
    holds = guarantee.held.exact or guarantee.held.basis.size > 0
    has_rows = head.protected.subspace is None
    # Held directions come from all protected rows, and the solver has seen only some
    # of the stored ones. So name the nearest.
    if has_rows and (
        (holds and not len(others)) or (head.protected.stored and len(others))
    ):
        clashing = fixed.where(np.isin(np.arange(len(fixed.sample)), rows[0]))
        nearest = np.unique(head.nearest_protected(clashing))
        others = np.r_[nearest, others[~np.isin(others, nearest)]]
    others = head.protected.places(others)
    ways = ["check their targets, or take them out of must_fix"]
    if len(others):
        ways.append("take those protected rows out")
    if settings.max_drift is not None:
        ways.append("raise max_drift")
    elif holds and has_rows and head.classes is not None:
        ways.append("set preserve='labels' and rank=None")
    elif holds:
        ways.append("allow some drift, with max_drift or rank")
    if not isinstance(settings.margin, str):
        ways.append("lower the margin")
    if head.held is None:
        ways.append("give the head more room with a kernel")
    cause = f"the protected rows {_listed(others)}" if len(others) else "the guarantee"
    return ConflictError(
        f"No model fixes the new rows {_listed(own)}: they clash with each other or "
        f"with {cause}. You can {'; or '.join(ways)}.",
        own,
        others,
    )


def too_far(
    head: Head, fixed: HeadRows, rows: list[HostArray], gamma: float, norm: float
) -> ConflictError:
    """Return the error for a ``gamma`` below ``norm``, the least that would do."""
    own = np.sort(fixed.sample.places(rows[0]))
    return ConflictError(
        f"gamma={gamma:.3g} is too small to fix the new rows {_listed(own)}. Try "
        f"gamma={1.01 * norm:.3g} or more, or gamma='auto'.",
        own,
        head.protected.places(rows[1]) if len(rows) > 1 else (),
    )


def lost_to_rounding(head: Head, rows: HostArray, others: HostArray) -> ConflictError:
    """Return the error for a step that holds in exact sums, but not in the model."""
    return ConflictError(
        "The step that fixes the must_fix rows is so large that the model's own "
        "rounding breaks a promise. They probably lie very near protected rows, or "
        "each other, with other targets. Check those, or use float64.",
        rows,
        head.protected.places(others[:MOST_NAMED]),
    )


def _listed(rows: HostArray) -> str:
    more = f" and {len(rows) - MOST_NAMED} more" if len(rows) > MOST_NAMED else ""
    return f"{rows[:MOST_NAMED].tolist()}{more}"

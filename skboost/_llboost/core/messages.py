"""What to tell a user whose model was kept, or whose rows cannot all be fixed.

Each message gives the cause with its figures, and the ways out that apply to this fit.
Rows come as indices among the job's fixed or protected rows, and are reported by their
positions in the user's input.
"""

import math

import numpy as np

from skboost._llboost.core.constraints import Findings, KeepOutputs
from skboost._llboost.core.held_out import MIN_GROUPS
from skboost._llboost.core.job import Guarantee, Job, Patch, Solver
from skboost._utils.backend import HostArray
from skboost.exceptions import ConflictError

KEPT = "so the head is kept"

MOST_NAMED = 10


def why_kept(solver: Solver, patch: Patch) -> str:
    """Return the cause of a patch's ``reason``, with its figures, and what may help."""
    return _EXPLAINED[patch.reason](solver, patch)


def _no_direction(solver: Solver, patch: Patch) -> str:
    head, settings, rank = solver.job.head, solver.job.settings, solver.guarantee.rank
    if not (rank or head.always_has_room):
        return f"The new rows are all zero, {KEPT}. Give rows that are not."
    cause = (
        f"Nothing is left to search: the {rank} protected directions span the new rows"
    )
    if head.always_has_room:
        cause = "The new rows are copies of protected ones"
    if settings.zero_drift:  # which overrules rank and preserve
        ways = ["a max_drift above 0"]
    elif not head.protected.has_rows:
        ways = [
            f"a rank below {rank}",
            "the rows themselves as protect, with max_drift",
        ]
    else:
        ways = ["preserve='labels'"] * (head.classes is not None) + ["max_drift"]
        if settings.rank is not None:
            ways = [f"rank=None with {' or '.join(ways)}"]
        ways += [f"a rank below {rank}"] * (rank > 0)
    advice = f"To make room, let the protected outputs move: give {', or '.join(ways)}."
    if head.protected.has_rows and not head.always_has_room:
        advice += " To keep them, give kernel='laplacian' or trees=True."
    return f"{cause}, {KEPT}. {advice}"


def _weak_evidence(solver: Solver, patch: Patch) -> str:
    evidence = patch.evidence
    assert evidence is not None
    if evidence.n_groups < MIN_GROUPS:
        return (
            f"The new rows form {evidence.n_groups} distinct row(s) or group(s), and "
            f"telling a gain from chance takes {MIN_GROUPS}, {KEPT}. More rows are "
            "needed. To correct just these, pass must_fix=True."
        )
    found = f"No step lowers the held-out loss of {evidence.loss:.3g}, {KEPT}."
    if evidence.gain:
        found = (
            f"The evidence for any step is weak, {KEPT}: at best the held-out loss of "
            f"{evidence.loss:.3g} falls by {evidence.gain:.2g}, with a standard error "
            f"of {evidence.error:.2g}."
        )
    return (
        f"{found} If there is anything to learn, more rows are needed than these "
        f"{evidence.n_groups:,}."
    )


def _rounding(solver: Solver, patch: Patch) -> str:
    found = patch.rejected
    assert found is not None
    cause = f"Every step found would flip {found.n_flips} tied protected row(s)"
    if KeepOutputs in found.broken or not found.n_flips:
        cause = f"Rounding would move a protected output by {found.drift:.3g}"
    lower = "" if solver.job.gamma is None else "lower gamma, "
    return (
        f"{cause}, {KEPT}. Standardise the features, use float64, {lower}or protect no "
        "tied rows."
    )


def _no_gain(solver: Solver, patch: Patch) -> str:
    job = solver.job
    if math.isnan(job.scorer.baseline):
        return f"The scorer gives NaN on the new rows, {KEPT}. Give another scoring."
    if job.settings.teacher is not None and job.fix is None:
        return (
            f"Moving towards the teacher gains nothing on the new rows, {KEPT}. The "
            "teacher predicts as the model does, or no better than it."
        )
    if not job.has_evidence:
        return f"All rows of must_fix are right already, {KEPT}."
    ways = [*solver.ways_to_gain, "more rows, among them some that the head gets wrong"]
    if job.gamma is not None:
        ways.insert(0, "gamma='auto'")
    return (
        f"No step found scores above the head's {job.scorer.baseline:.4g} on the new "
        f"rows, {KEPT}. Give {', or '.join(ways)}."
    )


def _change_rate(solver: Solver, patch: Patch) -> str:
    settings, ways = solver.job.settings, "Raise it, or give a larger holdout."
    if solver.job.head.classes is None and settings.max_drift is None:
        ways = "Any move of a prediction is a change, unless max_drift allows it."
    return (
        "Every step that gains changes more rows of holdout than "
        f"max_change_rate={settings.max_change_rate:g} allows, {KEPT}. {ways}"
    )


_EXPLAINED = {
    "change_rate": _change_rate,
    "no_direction": _no_direction,
    "weak_evidence": _weak_evidence,
    "rounding": _rounding,
    "no_gain": _no_gain,
}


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
        clashing = job.fixed.take(np.unique(own))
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
    cause = (
        f"the protected rows {_listed_rows(others)}" if len(others) else "the guarantee"
    )
    found = f"No model fixes the new rows {_listed_rows(own)}: they clash"
    if excess < math.inf:
        found = (
            f"Only an absurdly large step could fix the new rows {_listed_rows(own)}, "
            f"at least {excess:.1g} times as long as their errors ask for: they nearly "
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
    twins = (
        f"the protected rows {_listed_rows(others)}" if len(others) else "each other"
    )
    ways = ["check their targets, or take them out of must_fix"]
    if len(others):
        ways.append("take those protected rows out")
        if job.head.classes is None or job.settings.max_drift is not None:
            ways.append("let those move as far, with max_drift")
    return ConflictError(
        f"No trees fix the new rows {_listed_rows(own)}: they clash with {twins}, and "
        "equal them in every column that added trees read, which leaves out monotone "
        f"ones. You can {'; or '.join(ways)}.",
        own,
        others,
    )


def rule_in_the_way(rule: str, rows: HostArray, *, fixed: bool) -> ConflictError:
    """Return the error for fixed or protected rows that a rule in force covers."""
    if fixed:
        return ConflictError(
            f"The {rule} covers the new rows {_listed_rows(rows)}, and they do not "
            "come out right under it. Rules in force stay as they are, so withdraw "
            "it, or check those targets.",
            rows,
        )
    return ConflictError(
        f"The {rule} breaks the promise to the protected rows {_listed_rows(rows)}. "
        "Withdraw it, or take those rows out of protect.",
        protected_rows=rows,
    )


def too_far(job: Job, own: HostArray, others: HostArray, norm: float) -> ConflictError:
    """Return the error for a ``gamma`` below ``norm``, the least that would do."""
    own = _places(job, own)
    return ConflictError(
        f"gamma={job.gamma:.3g} is too small to fix the new rows {_listed_rows(own)}. "
        f"Try gamma={1.01 * norm:.3g} or more, or gamma='auto'.",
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


def _listed_rows(rows: HostArray) -> str:
    more = f" and {len(rows) - MOST_NAMED} more" if len(rows) > MOST_NAMED else ""
    return f"{rows[:MOST_NAMED].tolist()}{more}"

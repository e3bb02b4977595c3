"""The warning that says why a fit kept the model as it was."""

import math

from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.solvers.convex.selection import MIN_GROUPS

KEPT = "so the head is kept"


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
